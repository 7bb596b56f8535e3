// FP6 codes as operands of matrix cores.
//
// Host defines: T.

#pragma once

#include "../simt/fp6_gemm.h"
#include "matrix_core.h"

// The packed tiles of 16 rows. Those past the end repeat the last ones, and their results are dropped.
DEVICE const u32* tiles_of(const Params& p, i64 row_tile) {
    const i64 k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    return p.weight + least(row_tile, (p.n - 1) / TILE_ROWS) * k_tiles * TILE_WORDS;
}

// Row g (half 0) or g + 8 (half 1) of a run, at its true value. Every code is exact and normal in both f16
// and bf16, so it does not matter what the cores do with subnormals.
DEVICE Share decode_run(const u32 (&quads)[4], int half) {
    Share share;
    UNROLL for (int i = 0; i < 4; i++) {
        const Vec<f16, 2> pair = {{widen_pair(quads[i], half)}};
        if (IS_F16) {
            constexpr _Float16 FACTOR = (_Float16)F16_CORRECTION;
            const Registers<_Float16, 2>::Type correction = {FACTOR, FACTOR};
            share.w[i] = __builtin_bit_cast(u32, as_registers<_Float16, 2>(pair) * correction);
        } else {
            share.w[i] = join_halves(__float_as_uint(pair[0] * F16_CORRECTION),
                                     __float_as_uint(pair[1] * F16_CORRECTION), true);
        }
    }
    return share;
}

// Adds the product of operands that lie within one run. Each sum has the scales of its own left row.
DEVICE void multiply_add_scaled(Sums& sums, const Operand& weights, const Operand& x,
                                const u32 (&scales)[SUMS], int run) {
    Sums unscaled = {};
    multiply_add(unscaled, weights, x);
    UNROLL for (int e = 0; e < SUMS; e++) sums[e] += unscaled[e] * block_scale<T>(scales[e], run);
}
