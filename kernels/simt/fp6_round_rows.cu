// Rounds each row of the activations to E4M3, over the least power of two at which it fits. A block takes a row, and
// reads it twice, the second time from cache. A row with a value that is not finite gets a scale of NaN.
// Guaranteed by choose: rows are aligned, and 8 divides K.
//
// Host defines: T, THREADS.

#include "prelude.h"

struct Params {
    Rows<const T> x;
    Rows<u8> codes;
    f32* scales;
    i64 k;
};

DEVICE u32 greater(u32 a, u32 b) { return a > b ? a : b; }

KERNEL(fp6_round_rows, THREADS, 1) {
    await_earlier_kernels();
    const T* x = p.x[blockIdx.x];
    // Magnitudes compare as their bits do, and NaN is above all.
    u32 pairs = 0;
    UNROLL_BY(4) for (int column = 8 * threadIdx.x; column < p.k; column += 8 * THREADS) {
        const auto eight = Vec<T, 8>::load(x + column);
        UNROLL for (int i = 0; i < 4; i++) pairs = greater_halves(pairs, eight.w[i] & 0x7fff7fffu);
    }
    const f32 own = Vec<T, 1>{{greater(pairs & 0xffff, pairs >> 16)}}[0];
    const f32 greatest = Reducer<THREADS>().max(is_finite(own) ? own : INFINITE);
    // 448 is 1.75 · 2⁸.
    const u32 field = greater(__float_as_uint(greatest) + 0x1fffff >> 23, 9u) - 8;
    const f32 inverse = __uint_as_float(254 - field << 23);
    if (threadIdx.x == 0) p.scales[blockIdx.x] = is_finite(greatest) ? __uint_as_float(field << 23) : NOT_A_NUMBER;
    UNROLL_BY(4) for (int column = 8 * threadIdx.x; column < p.k; column += 8 * THREADS) {
        const auto eight = Vec<T, 8>::load(x + column);
        const auto pair = [&](int i) { return round_to_fp8_pair(eight[i] * inverse, eight[i + 1] * inverse, 3); };
        *(Words2*)(p.codes[blockIdx.x] + column) = {{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}};
    }
}
