// Scales for a product whose sums stay in the tensor cores until the end, so that only a whole row's can be scaled.
//
// With block scales, that is the row's greatest. Each block's weights are multiplied by their own scale over it,
// which is exact in 16 bits down to a ratio of 2^-DEEPEST. A row with a block below that is wide, and its tile is
// left to multiply_wide().
//
// Host defines: BIAS_T, BLOCK_SCALES, T.

#pragma once

#include "fp6_mma.h"

constexpr int DEEPEST = 22;
// The exponent field of the greatest multiplier. In f16 it lifts the weights as far from underflow as can be.
constexpr int TOP_FIELD = IS_F16 ? 30 : 254 - EXPONENT_BIAS;
// Undoes the power of two that decoding leaves in the weights.
constexpr f32 SUM_CORRECTION = !IS_F16 ? 1 : BLOCK_SCALES ? F16_CORRECTION * 0x1p-15f : F16_CORRECTION;

#define MULTIPLY_PAIR(type)                                                                        \
    asm("{ .reg .b16 side<2>; .reg .b32 both; mov.b32 {side0, side1}, %1; mov.b32 both, {side%2, side%2};" \
        "fma.rn." type "x2 %0, %0, both, %3; }"                                                    \
        : "+r"(pair)                                                                               \
        : "r"(factors), "n"(SIDE), "r"(0x80008000u))

// Both values of `pair` times one of the two `factors`.
template <int SIDE> DEVICE u32 multiply_pair(u32 pair, u32 factors) {
    if constexpr (IS_F16) MULTIPLY_PAIR("f16");
    else MULTIPLY_PAIR("bf16");
    return pair;
}

// Of a lane's two rows in one tile.
struct RowScales {
    f32 scale[2];
    Vec<BIAS_T, 1> bias[2];
    // Twice 16 bits that take a block's scale to its multiplier's exponent field.
    u32 to_field[2];
    bool is_wide = false;

    DEVICE void load(const Params& p, const u32* ranges, i64 first_row, int lane) {
        UNROLL for (int half = 0; half < 2; half++) {
            const i64 row = least(first_row + lane / 4 + 8 * half, p.n - 1);
            bias[half] = Vec<BIAS_T, 1>::load_if(p.bias, p.bias + row);
            if (BLOCK_SCALES) {
                const u32 range = ranges[row], greatest = range & 255;
                scale[half] = block_scale<T>(greatest, 0);
                to_field[half] = (TOP_FIELD - greatest & 0xffff) * 0x10001;
                is_wide |= greatest - (range >> 8) > DEEPEST;
            } else {
                scale[half] = p.scales[row];
            }
        }
    }

    DEVICE f32 finish(f32 sum, int half) const { return sum * SUM_CORRECTION * scale[half] + bias[half][0]; }
};

// A lane's share of a tile.
struct LaneTile {
    u32 words[12];
    // For each of its rows, those of runs 0 and 1 and those of runs 2 and 3.
    u32 multipliers[2][2];

    DEVICE void load(const u32* tile, const RowScales& rows, int lane) {
        UNROLL for (int plane = 0; plane < 3; plane++) {
            const auto four = Vec<u32, 4>::load(tile + (plane * LANES + lane) * 4);
            UNROLL for (int i = 0; i < 4; i++) words[plane * 4 + i] = four.w[i];
        }
        if (!BLOCK_SCALES) return;
        const auto scales = load_lane_scales(tile, lane);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 pair = __byte_perm(scales.w[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
            // A block of zeros may have any scale, and its multiplier must still be finite.
            const u32 fields = __viaddmin_s16x2_relu(pair, rows.to_field[i / 2], TOP_FIELD * 0x10001);
            multipliers[i / 2][i % 2] = fields << T_MANTISSA_BITS;
        }
    }

    // Fills the 16 rows of `weights` from core matrix `first` on.
    template <int ROWS> DEVICE void decode_run(RegisterTile<T, ROWS, 32>& weights, int first, int run) const {
        u32 quads[4];
        split_run(words + 3 * run, quads);
        UNROLL for (int i = 0; i < 8; i++) {
            const u32 unscaled = widen_to_t(quads[i / 2], i % 2);
            const u32 factors = BLOCK_SCALES ? multipliers[i % 2][run / 2] : 0;
            weights.w[first + i % 2][i / 2] = !BLOCK_SCALES ? decode(quads[i / 2], i % 2)
                                              : run % 2     ? multiply_pair<1>(unscaled, factors)
                                                            : multiply_pair<0>(unscaled, factors);
        }
    }
};
