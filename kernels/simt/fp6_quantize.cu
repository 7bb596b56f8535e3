// One block quantizes a row: its largest magnitude, then its codes. With BLOCK_SCALES, each set of 32 threads
// does that for one block of values at a time.
//
// Host defines: BLOCK_SCALES, MANTISSA_BITS, T, THREADS.

#include "fault.h"
#include "fp6.h"

struct Params {
    Rows<const T> weight;
    Rows<u8> codes;
    Rows<u8> block_scales;
    f32* scales;
    Fault* fault;
    i64 width;
    u32 scales_are_given;
    u32 carry;  // Added to the bits of a block's largest magnitude before its exponent is taken.
};

DEVICE u8 encode(f32 x) {
    f32 size = fminf(fabsf(x), FP6_MAX);
    // Subnormals share the step of the lowest binade, and rounding up past a binade's end carries into the
    // next.
    int binade = max((int)(__float_as_uint(size) >> 23) - 127, 1 - EXPONENT_BIAS);
    int steps = __float2int_rn(size * __uint_as_float((u32)(127 + MANTISSA_BITS - binade) << 23));
    return (__float_as_uint(x) >> 31 << 5) | (((binade + EXPONENT_BIAS - 1) << MANTISSA_BITS) + steps);
}

#if BLOCK_SCALES

KERNEL(quantize, THREADS, 1) {
    await_earlier_kernels();
    constexpr int EMAX = MANTISSA_BITS == 2 ? 4 : 2;
    const i64 row = blockIdx.x;
    bool is_bad = false;
    for (i64 first = 0; first < p.width; first += THREADS) {
        const i64 k = first + threadIdx.x;
        const f32 x = k < p.width ? read(p.weight[row] + k) : 0;
        is_bad |= !is_finite(x);
        const f32 largest = Reducer<32, THREADS>().max(fabsf(x));
        const int scale = max((int)((__float_as_uint(largest) + p.carry) >> 23) - EMAX, 0);
        if (k >= p.width) continue;
        if (k % 32 == 0) p.block_scales[row][k / 32] = scale;
        p.codes[row][k] = encode(x * __uint_as_float((u32)(254 - scale) << 23));
    }
    if (is_bad) report(p.fault, NON_FINITE_WEIGHT, row);
}

#else

KERNEL(quantize, THREADS, 1) {
    await_earlier_kernels();
    const i64 row = blockIdx.x;
    f32 largest = 0;
    UNROLL_BY(4) for (i64 k = threadIdx.x; k < p.width; k += THREADS) {
        f32 x = read(p.weight[row] + k);
        largest = fmaxf(largest, is_finite(x) ? fabsf(x) : INFINITE);
    }
    largest = Reducer<THREADS>().max(largest);
    f32 scale = p.scales_are_given ? p.scales[row]
                : largest == 0     ? 1
                                   : fmaxf(largest / FP6_MAX, F32_MIN_NORMAL);
    if (threadIdx.x == 0) {
        if (!p.scales_are_given) p.scales[row] = scale;
        if (!is_finite(largest)) report(p.fault, NON_FINITE_WEIGHT, row);
        else if (!(scale > 0 && is_finite(scale))) report(p.fault, BAD_SCALE, row);
    }
    UNROLL_BY(4) for (i64 k = threadIdx.x; k < p.width; k += THREADS)
        p.codes[row][k] = encode(read(p.weight[row] + k) / scale);
}

#endif
