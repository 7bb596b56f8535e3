// FP6 codes as the A operand of tensor cores, and activations as the B operand of mma.sync.
//
// Host defines: MANTISSA_BITS, T.

#pragma once

#include "../simt/fp6_gemm.h"
#include "mma.h"

// Of K, for which weights are fetched into L2 while the kernel before drains. More would hold up that one's loads.
constexpr int PREFETCH_STEPS = 1;

constexpr bool IS_F16 = same_type<T, f16>;

constexpr int T_MANTISSA_BITS = IS_F16 ? 10 : 7;

// widen_pair() to T. Where the bits must move, extending each byte's sign first saves an instruction.
DEVICE u32 widen_to_t(u32 quad, int half) {
    constexpr int SHIFT = T_MANTISSA_BITS - MANTISSA_BITS;
    if (SHIFT == 8) return widen_pair(quad, half);
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(quad), "r"(half ? 0xa280 : 0xb391));
    return extended << SHIFT & (0x80008000u | 0x001f001fu << SHIFT);
}

// f16 weights stay 2^12 or 2^14 too small until the epilogue. In bf16 that would underflow, so they are
// corrected here.
DEVICE u32 decode(u32 quad, int half) {
    u32 pair = widen_to_t(quad, half);
    if (IS_F16) return pair;
    constexpr u32 CORRECTION = (254 - EXPONENT_BIAS) * 0x00800080u, MINUS_ZEROS = 0x80008000u;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(CORRECTION), "r"(MINUS_ZEROS));
    return pair;
}

// Of 16 rows by a run's 32 columns, from a lane's three words.
DEVICE RegisterTile<T, TILE_ROWS, 32> decode_run(const u32* words) {
    u32 quads[4];
    split_run(words, quads);
    RegisterTile<T, TILE_ROWS, 32> weights;
    UNROLL for (int i = 0; i < 8; i++) weights.w[i % 2][i / 2] = decode(quads[i / 2], i % 2);
    return weights;
}

// The activations that meet each run of the `k`-th tile, straight from global memory.
template <int COUNT>
DEVICE void load_runs(RegisterTile<T, COUNT, 32> (&x)[RUNS], const Params& p, i64 first_token, int k) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < COUNT / 8; i++)
        UNROLL for (int run = 0; run < RUNS; run++) {
            const i64 token = first_token + 8 * i + lane / 4;
            const auto eight = load_run_activations(p, token, k * TILE_COLUMNS + run * 32, lane);
            UNROLL for (int j = 0; j < 4; j++) x[run].w[i][j] = eight.w[j];
        }
}

// A warp's sums of a tile of rows for eight tokens, straight from global memory, with each block's scaled in f32.
DEVICE Accumulator<TILE_ROWS, 8> wide_sums(const Params& p, int k_tiles, i64 first_token, i64 row_tile, int lane) {
    Accumulator<TILE_ROWS, 8> sums = {};
    UNROLL_BY(1) for (int k = 0; k < k_tiles; k++) {
        const u32* tile = p.weight + (row_tile * k_tiles + k) * TILE_WORDS;
        const LaneWords words = LaneWords::load(tile, lane);
        const auto scales = load_lane_scales(tile, lane);
        RegisterTile<T, 8, 32> x[RUNS];
        load_runs(x, p, first_token, k);
        UNROLL for (int run = 0; run < RUNS; run++) {
            Accumulator<TILE_ROWS, 8> terms = {};
            mma(terms, decode_run(words.w + 3 * run), x[run]);
            UNROLL for (int i = 0; i < 4; i++) sums[i] += terms[i] * block_scale<T>(scales.w[i / 2], run);
        }
    }
    if (IS_F16) sums.for_each([](f32& sum, Position) { sum *= F16_CORRECTION; });
    return sums;
}

DEVICE void multiply_wide(const Params& p, int k_tiles, i64 first_token, i64 row_tile, int lane) {
    wide_sums(p, k_tiles, first_token, row_tile, lane).for_each([&](f32 sum, Position at) {
        write_result(p, first_token + at.column, row_tile * TILE_ROWS + at.row, sum);
    });
}
