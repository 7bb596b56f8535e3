// The FP6 product on matrix units that take MXFP6 as it is, against rows of x that `fp6_round_rows.cu` has made E4M3.
// A row's power of two is the scale of each of its blocks, so the instruction applies both scales, and every code and
// scale is exact.
//
// A wave owns TILES tiles of rows by BATCHES batches of tokens, and takes all of K straight from memory to registers.
// The waves of a block read the same tokens. Limited by those loads.
// Guaranteed by choose: block scales, the packed form in which a run is eight neighbours, and 8 divides K.
//
// Host defines: BATCHES, BIAS_T, BLOCK_WAVES, T, TILES, WAVE.

#pragma once

#include "fp6.h"

struct Params {
    Rows<const u8> x;
    const f32* x_scales;
    Rows<T> y;
    const u32* weight;
    const BIAS_T* bias;
    i64 m, n, k;
};

// Eight codes of a token from `column` on, with zeros past its end.
DEVICE Vec<u8, 8> load_codes(const Params& p, i64 token, i64 column) {
    return Vec<u8, 8>::load_if(column < p.k, p.x[token] + column);
}

// Four neighbouring codes of row g (half 0) or g + 8 (half 1), from two quads, each in the low six bits of a byte.
DEVICE u32 codes_of_row(u32 first, u32 second, int half) {
    const u32 bytes = pick_bytes(first >> 8 * (1 - half), second >> 8 * (1 - half), 0x6420);
    return (bytes & 0x1f1f1f1fu) | (bytes >> 2 & 0x20202020u);
}

// `Unit` is a vendor's instruction for a tile by TOKENS tokens, which leaves four sums in each lane. It has:
// - Weights and Tokens, the lane's parts of a tile's columns, and multiply();
// - own_token(), of which the lane loads the codes and gives the scale;
// - row_of_sum() and token_of_sum().
template <class Unit> DEVICE void multiply_scaled(const Params& p) {
    await_earlier_kernels();
    const int lane = threadIdx.x % WAVE;
    const i64 row_tiles = (p.n + TILE_ROWS - 1) / TILE_ROWS, k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const i64 groups = (row_tiles + BLOCK_WAVES * TILES - 1) / (BLOCK_WAVES * TILES);
    const i64 first_tile = (blockIdx.x % groups * BLOCK_WAVES + threadIdx.x / WAVE) * TILES;
    const i64 first_token = blockIdx.x / groups * BATCHES * Unit::TOKENS;
    if (first_tile >= row_tiles) return;

    // Rows and tokens past the end repeat the last ones, and their results are dropped.
    const auto own_token = [&](int batch) {
        return least(first_token + batch * Unit::TOKENS + Unit::own_token(lane), p.m - 1);
    };
    // The exponent field of a power of two is its E8M0 code.
    u32 token_scales[BATCHES];
    UNROLL for (int batch = 0; batch < BATCHES; batch++)
        token_scales[batch] = __float_as_uint(p.x_scales[own_token(batch)]) >> 23;

    f32 sums[BATCHES][TILES][4] = {};
    for (i64 k = 0; k < k_tiles; k++) {
        typename Unit::Weights weights[TILES];
        UNROLL for (int i = 0; i < TILES; i++)
            weights[i].load(p.weight + (least(first_tile + i, row_tiles - 1) * k_tiles + k) * TILE_WORDS, lane);
        UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            typename Unit::Tokens x;
            x.load(p, own_token(batch), k * TILE_COLUMNS, lane);
            UNROLL for (int i = 0; i < TILES; i++) Unit::multiply(sums[batch][i], weights[i], x, token_scales[batch]);
        }
    }

    UNROLL for (int batch = 0; batch < BATCHES; batch++)
        UNROLL for (int at = 0; at < TILES * 4; at++) {
            const i64 token = first_token + batch * Unit::TOKENS + Unit::token_of_sum(lane, at % 4);
            const i64 row = (first_tile + at / 4) * TILE_ROWS + Unit::row_of_sum(lane, at % 4);
            if (token >= p.m || row >= p.n) continue;
            // This does not count on what the instruction makes of a scale that is NaN.
            const f32 sum = is_finite(p.x_scales[token]) ? sums[batch][at / 4][at % 4] : NOT_A_NUMBER;
            write(p.y[token] + row, sum + (p.bias ? read(p.bias + row) : 0));
        }
}
