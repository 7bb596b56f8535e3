// Scales for a product whose sums stay in the tensor cores until the end, so that only a whole row's can be scaled.
//
// With block scales, that is the row's greatest. Each block's weights are multiplied by their own scale over it, and
// become factors of type W: T, or E4M3. That is exact down to some ratio. A row with a block below it is wide, and its
// tile is left to multiply_wide().
//
// Host defines: BIAS_T, BLOCK_SCALES, MANTISSA_BITS, T.

#pragma once

#include "../simt/fp6_range.h"
#include "fp6_mma.h"

template <class W> struct Decoding {
    // The type of the multiplication.
    typedef T Wide;
    // The exponent field of the greatest multiplier. In f16 it lifts the weights as far from underflow as can be.
    static constexpr int TOP_FIELD = IS_F16 ? 30 : 254 - EXPONENT_BIAS;
    // Undoes the power of two that decoding leaves in the weights.
    static constexpr f32 CORRECTION = !IS_F16 ? 1 : BLOCK_SCALES ? F16_CORRECTION * 0x1p-15f : F16_CORRECTION;

    static DEVICE bool is_wide(u32 range) { return (range & 255) - (range >> 8) > 22; }
};

template <> struct Decoding<e4m3> {
    typedef f16 Wide;
    // A code's exponent lands in the low end of E4M3's, whose bias is 7.
    static constexpr int TOP_FIELD = 15 + 7 - EXPONENT_BIAS + FP8_HEADROOM;
    static constexpr f32 CORRECTION = BLOCK_SCALES ? 1.0f / (1 << FP8_HEADROOM) : 1 << (7 - EXPONENT_BIAS);

    static DEVICE bool is_wide(u32 range) { return is_beyond_e4m3(range); }
};

#define MULTIPLY_PAIR(type)                                                                        \
    asm("{ .reg .b16 side<2>; .reg .b32 both; mov.b32 {side0, side1}, %1; mov.b32 both, {side%2, side%2};" \
        "fma.rn." type "x2 %0, %0, both, %3; }"                                                    \
        : "+r"(pair)                                                                               \
        : "r"(factors), "n"(SIDE), "r"(0x80008000u))

// Both values of `pair` times one of the two `factors`.
template <class Wide, int SIDE> DEVICE u32 multiply_pair(u32 pair, u32 factors) {
    if constexpr (same_type<Wide, f16>) MULTIPLY_PAIR("f16");
    else MULTIPLY_PAIR("bf16");
    return pair;
}

// Of a lane's two rows in one tile.
template <class W> struct RowScales {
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
                to_field[half] = (Decoding<W>::TOP_FIELD - greatest & 0xffff) * 0x10001;
                is_wide |= Decoding<W>::is_wide(range);
            } else {
                scale[half] = p.scales[row];
            }
        }
    }

    DEVICE f32 finish(f32 sum, int half, f32 token_scale = 1) const {
        constexpr f32 CORRECTION = Decoding<W>::CORRECTION;
        // A wide row aside, this scale is far from the ends of f32.
        if (same_type<W, e4m3> && BLOCK_SCALES) return sum * (CORRECTION * scale[half] * token_scale) + bias[half][0];
        return sum * CORRECTION * (scale[half] * token_scale) + bias[half][0];
    }
};

// A lane's share of a tile.
template <class W> struct LaneTile {
    typedef typename Decoding<W>::Wide Wide;
    u32 words[12];
    // For each of its rows, those of runs 0 and 1 and those of runs 2 and 3.
    u32 multipliers[2][2];

    DEVICE void load(const u32* tile, const RowScales<W>& rows, int lane) {
        UNROLL for (int plane = 0; plane < 3; plane++) {
            const auto four = Vec<u32, 4>::load(tile + (plane * LANES + lane) * 4);
            UNROLL for (int i = 0; i < 4; i++) words[plane * 4 + i] = four.w[i];
        }
        if (!BLOCK_SCALES) return;
        const auto scales = load_lane_scales(tile, lane);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 pair = __byte_perm(scales.w[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
            // A block of zeros may have any scale, and its multiplier must still be finite.
            const u32 fields = __viaddmin_s16x2_relu(pair, rows.to_field[i / 2], Decoding<W>::TOP_FIELD * 0x10001);
            multipliers[i / 2][i % 2] = fields << (same_type<Wide, f16> ? 10 : 7);
        }
    }

    // Fills the 16 rows of `weights` from core matrix `first` on, with the runs from `first_run` on.
    template <int ROWS, int COLUMNS>
    DEVICE void decode(RegisterTile<W, ROWS, COLUMNS>& weights, int first, int first_run) const {
        UNROLL for (int done = 0; done < COLUMNS / 32; done++) {
            const int run = first_run + done;
            u32 quads[4];
            split_run(words + 3 * run, quads);
            UNROLL for (int i = 0; i < 4 * sizeof(W); i++)
                weights.w[first + i % 2][done * 2 * sizeof(W) + i / 2] = decode_word(quads, i / 2, i % 2, run);
        }
    }

  private:
    DEVICE u32 scaled(u32 pair, int half, int run) const {
        const u32 factors = multipliers[half][run / 2];
        return run % 2 ? multiply_pair<Wide, 1>(pair, factors) : multiply_pair<Wide, 0>(pair, factors);
    }

    // In E4M3 a word has two quads' columns, and `fp6_round_rows.cu` gives x in the same order.
    DEVICE u32 decode_word(const u32 (&quads)[4], int word, int half, int run) const {
        if constexpr (same_type<W, e4m3>) {
            u32 codes = __byte_perm(quads[2 * word], quads[2 * word + 1], half ? 0x6420 : 0x7531) & CODE_BITS;
            if (MANTISSA_BITS == 2) codes += codes & 0x1f1f1f1fu;
            if (!BLOCK_SCALES) return codes;
            u32 low, high;
            asm("{ .reg .b16 pair<2>; mov.b32 {pair0, pair1}, %2;"
                "cvt.rn.f16x2.e4m3x2 %0, pair0; cvt.rn.f16x2.e4m3x2 %1, pair1; }"
                : "=r"(low), "=r"(high)
                : "r"(codes));
            asm("{ .reg .b16 pair<2>; cvt.rn.satfinite.e4m3x2.f16x2 pair0, %1; cvt.rn.satfinite.e4m3x2.f16x2 pair1, %2;"
                "mov.b32 %0, {pair0, pair1}; }"
                : "=r"(codes)
                : "r"(scaled(low, half, run)), "r"(scaled(high, half, run)));
            return codes;
        } else {
            return BLOCK_SCALES ? scaled(widen_to_t(quads[word], half), half, run) : ::decode(quads[word], half);
        }
    }
};
