// FP6 codes with MANTISSA_BITS of 2 or 3, and their packed forms.
//
// A weight is padded with zeros to tiles of 16 rows by 128 columns, stored along K first. A tile is 12 words
// for each of 32 lanes, in three planes of 16 bytes a lane, so that a wave's loads are dense. Lane 4g + t
// holds rows g and g + 8, in four runs: run q is eight of columns 32q to 32q + 31, in words 3q to 3q + 2.
//
// A run is four quads of four codes. A quad has two neighbouring columns, from quad_column() on: those of row g
// in bytes 1 and 3, those of row g + 8 in bytes 0 and 2. In its byte a code has its sign in bit 7 and the rest
// in bits 4 to 0, which for e3m2 is the high byte of an f16. Quads 0 to 2 are the three words, and quad 3 is
// spread over their bits 6 and 5.
//
// A run lies in one block of 32. With block scales a tile ends in 16 more words: word 2g has the four scales
// of row g, that of run 0 lowest, and word 2g + 1 those of row g + 8. After the last tile comes a word for
// each padded row, with its greatest scale in bits 0 to 7 and its least in bits 8 to 15. Those count only
// blocks that hold a value other than ±0, and are both 0 if there is none.
//
// Host defines: BLOCK_SCALES, COLUMN_ORDER, MANTISSA_BITS.

#pragma once

#include "prelude.h"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128, LANES = 32, RUNS = 4;
constexpr int CODE_WORDS = 384, TILE_WORDS = CODE_WORDS + (BLOCK_SCALES ? TILE_ROWS : 0);
constexpr int EXPONENT_BIAS = MANTISSA_BITS == 2 ? 3 : 1;
constexpr f32 FP6_MAX = MANTISSA_BITS == 2 ? 28.0f : 7.5f;
// E4M3 holds every code times 2^FP8_HEADROOM, and times so many lower powers of two.
constexpr int FP8_HEADROOM = MANTISSA_BITS == 2 ? 4 : 5, FP8_SPAN = MANTISSA_BITS == 2 ? 9 : 11;
constexpr u32 CODE_BITS = 0x9f9f9f9fu;

// Where the lanes fetch x, each takes eight neighbouring columns, which is one load. Matrix units that fetch it
// themselves pair a lane's quads with every fourth pair of columns.
DEVICE int quad_column(int lane, int quad) {
    return COLUMN_ORDER ? 8 * quad + lane % 4 * 2 : lane % 4 * 8 + 2 * quad;
}

DEVICE u32 rotate_left(u32 x, int by) { return x << by | x >> (32 - by); }
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }

// Bits 6 and 5 of each byte of the results hold anything.
DEVICE void split_run(const u32* words, u32 (&quads)[4]) {
    UNROLL for (int i = 0; i < 3; i++) quads[i] = words[i];
    quads[3] = select_bits(0x18181818u, words[2] >> 2,
                           select_bits(0x81818181u, rotate_left(words[0], 2), words[1] >> 4));
}

// A run of any lane of a tile.
DEVICE void load_quads(const u32* tile, int lane, int run, u32 (&quads)[4]) {
    u32 words[3];
    UNROLL for (int i = 0; i < 3; i++) words[i] = tile[((3 * run + i) / 4 * LANES + lane) * 4 + (3 * run + i) % 4];
    split_run(words, quads);
}

DEVICE void join_run(const u32 (&quads)[4], u32 (&words)[3]) {
    words[0] = select_bits(CODE_BITS, quads[0], rotate_left(quads[3], 30));
    words[1] = select_bits(CODE_BITS, quads[1], quads[3] << 4);
    words[2] = select_bits(CODE_BITS, quads[2], quads[3] << 2);
}

// Row g (half 0) or g + 8 (half 1) of a quad, as two f16. A code's exponent lands in the low end of theirs,
// so they are its value times 2^(EXPONENT_BIAS − 15), subnormals too.
DEVICE u32 widen_pair(u32 quad, int half) {
    constexpr int SHIFT = MANTISSA_BITS - 2;
    u32 high = half ? quad << 8 : quad;
    if (SHIFT == 0) return high & 0x9f009f00u;
    return (high & 0x80008000u) | ((half ? quad << (8 - SHIFT) : quad >> SHIFT) & (0x1f001f00u >> SHIFT));
}

constexpr f32 F16_CORRECTION = 1 << (15 - EXPONENT_BIAS);

// Where in a tile the scales of one of its rows are.
DEVICE int scale_word(int row) { return CODE_WORDS + row % 8 * 2 + row / 8; }

// The power of two that scales a run, for activations of type X. The least, 2^-127, is subnormal and takes
// one more instruction. In f16 no sum is large enough to show through it, so there it is 0.
template <class X> DEVICE f32 block_scale(u32 scales, int run) {
    const u32 bits = (run < 3 ? scales << (23 - 8 * run) : scales >> 1) & 0x7f800000u;
    return same_type<X, f16> ? __uint_as_float(bits) : fmaxf(__uint_as_float(bits), 0x1p-127f);
}

// The scales of a lane's two rows.
DEVICE Vec<u32, 2> load_lane_scales(const u32* tile, int lane) {
    return Vec<u32, 2>::load_if(BLOCK_SCALES, tile + scale_word(lane / 4));
}

struct LaneWords {
    u32 w[12];

    static DEVICE LaneWords load(const u32* tile, int lane) {
        LaneWords words;
        UNROLL for (int plane = 0; plane < 3; plane++) {
            auto four = Vec<u32, 4>::stream(tile + (plane * LANES + lane) * 4);
            UNROLL for (int i = 0; i < 4; i++) words.w[plane * 4 + i] = four.w[i];
        }
        return words;
    }
};
