// Multiplies again the tiles of rows that were not exact once widened, with each block's sums scaled in f32. A block is
// one wave, which takes a tile for a share of the tokens. Mostly there is nothing to do.
// Guaranteed by choose: block scales, and whole tiles of rows.
//
// Host defines: FAMILY, T, WAVE.

#include "../simt/fp6_range.h"
#include "fp6_decode.h"

DEVICE bool needs_mending(u32 range) {
    // Below this scale a bf16 weight may be subnormal, which CDNA 2 takes for zero.
    constexpr u32 LEAST_NORMAL = 5;
    return is_beyond<T>(range) || (FAMILY == CDNA2 && range >> 8 < LEAST_NORMAL);
}

// Adds the `run`-th block of 32 columns of a row of tiles.
DEVICE void add_run(Sums& sums, const Params& p, const u32* tiles, i64 token, i64 run) {
    const u32* tile = tiles + run / RUNS * TILE_WORDS;
    u32 scales[SUMS];
    UNROLL for (int e = 0; e < SUMS; e++) scales[e] = tile[scale_word(first_sum_row() + e)] >> run % RUNS * 8;
    UNROLL for (int part = 0; part < 4; part += GROUPS) {
        const Operand weights = Operand::of([&](int group) {
            u32 quads[4];
            load_quads(tile, left_row() % 8 * 4 + part + group, run % RUNS, quads);
            return decode_run(quads, left_row() / 8);
        });
        const Operand x =
            Operand::of([&](int group) { return load_activations(p, token, run * 32 + (part + group) * 8); });
        multiply_add_scaled(sums, weights, x, scales, 0);
    }
}

KERNEL(fp6_mend, WAVE, 1) {
    const i64 row_tiles = p.n / TILE_ROWS, row_tile = blockIdx.x % row_tiles, top = row_tile * TILE_ROWS;
    const u32* ranges = p.weight + row_tiles * ((p.k + TILE_COLUMNS - 1) / TILE_COLUMNS) * TILE_WORDS;
    bool is_needed = false;
    UNROLL_BY(1) for (int row = 0; row < TILE_ROWS; row++) is_needed |= needs_mending(ranges[top + row]);
    if (!is_needed) return;

    for (i64 first = blockIdx.x / row_tiles * 16; first < p.m; first += gridDim.x / row_tiles * 16) {
        Sums sums = {};
        UNROLL_BY(1) for (i64 run = 0; run * 32 < p.k; run++)
            add_run(sums, p, tiles_of(p, row_tile), first + right_row(), run);
        UNROLL for (int e = 0; e < SUMS; e++) write_result(p, first + right_row(), top + first_sum_row() + e, sums[e]);
    }
}
