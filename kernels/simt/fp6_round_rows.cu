// Rounds each row of the activations to E4M3, over the least power of two at which it fits. A block takes a row, and
// reads it twice, the second time from cache. A row with a value that is not finite gets a scale of NaN.
// With IN_ORDER_OF_QUADS, each 16 columns come as a lane has them in two quads of a packed weight: 0, 1, 8, 9, 2, 3, …
// Guaranteed by choose: rows are aligned, and 16 divides K.
//
// Host defines: IN_ORDER_OF_QUADS, T, THREADS.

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
    UNROLL_BY(2) for (int column = 16 * threadIdx.x; column < p.k; column += 16 * THREADS) {
        const Vec<T, 8> halves[2] = {Vec<T, 8>::load(x + column), Vec<T, 8>::load(x + column + 8)};
        Words4 codes = {};
        UNROLL for (int to = 0; to < 8; to++) {
            const int from = IN_ORDER_OF_QUADS ? to % 2 * 8 + to / 2 * 2 : 2 * to;
            const f32 low = halves[from / 8][from % 8], high = halves[from / 8][from % 8 + 1];
            codes.w[to / 2] |= round_to_fp8_pair(low * inverse, high * inverse, 3) << to % 2 * 16;
        }
        *(Words4*)(p.codes[blockIdx.x] + column) = codes;
    }
}
