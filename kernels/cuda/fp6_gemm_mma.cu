// The FP6 product by mma.sync, transposed: decoded weights are the A operand, and tokens the narrow B. A block owns
// TILES tiles of rows by TOKENS tokens, and its warps split K. Weights and activations go from memory straight to
// registers, DEPTH steps ahead. Limited by memory bandwidth at few tokens.
//
// A run is one block of scales, so with those its products are summed apart and then scaled in f32.
//
// Host defines: BLOCKS, BLOCK_SCALES, DEPTH, PREFETCH, T, THREADS, TILES, TOKENS.

#include "fp6_mma.h"

constexpr int WARPS = THREADS / 32;
typedef Accumulator<TILE_ROWS, TOKENS> Sums;

// The four lanes of a row need the same scales, so each holds and decodes those of one tile.
DEVICE void add_scaled(Sums& sums, const Sums& terms, Vec<u32, 2> scales, int t, int run) {
    UNROLL for (int half = 0; half < 2; half++) {
        f32 scale = block_scale<T>(scales.w[half], run);
        if (TILES > 1) scale = __shfl_sync(~0u, scale, t, 4);
        UNROLL for (int j = 0; j < Sums::ACROSS; j++)
            UNROLL for (int side = 0; side < 2; side++) sums.v[j][half][side] += terms.v[j][half][side] * scale;
    }
}

struct Stage {
    LaneWords weights[TILES];
    Vec<u32, 2> scales;
    RegisterTile<T, TOKENS, 32> x[RUNS];
};

KERNEL(fp6_gemm, THREADS, BLOCKS) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 batches = (p.m + TOKENS - 1) / TOKENS;
    const i64 first_token = (i64)(blockIdx.x % batches) * TOKENS, first_tile = (i64)(blockIdx.x / batches) * TILES;
    const int k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    // Tiles past the end repeat the last one, and their results are dropped.
    auto tile_row = [&](int t) {
        return p.weight + least(first_tile + t, (p.n - 1) / TILE_ROWS) * k_tiles * TILE_WORDS;
    };
    const u32* weights[TILES];
    UNROLL for (int t = 0; t < TILES; t++) weights[t] = tile_row(t);

    // The first weights are on their way while the kernel before drains.
    const int lines = least(k_tiles, WARPS * PREFETCH) * TILE_WORDS / 32;
    UNROLL for (int t = 0; t < TILES; t++)
        for (int line = threadIdx.x; line < lines; line += THREADS) prefetch(weights[t] + line * 32);
    await_earlier_kernels();

    Stage stages[DEPTH];
    auto load = [&](Stage& stage, int tile) {
        if (tile >= k_tiles) return;
        UNROLL for (int t = 0; t < TILES; t++)
            stage.weights[t] = LaneWords::load(weights[t] + (i64)tile * TILE_WORDS, lane);
        stage.scales = load_lane_scales(tile_row(lane % TILES) + (i64)tile * TILE_WORDS, lane);
        load_runs(stage.x, p, first_token, tile);
    };
    UNROLL for (int s = 0; s < DEPTH; s++) load(stages[s], warp + s * WARPS);

    Sums sums[TILES] = {};
    for (int tile = warp; tile < k_tiles;) {
        UNROLL for (int s = 0; s < DEPTH; s++, tile += WARPS) {
            if (tile >= k_tiles) break;
            UNROLL for (int run = 0; run < RUNS; run++)
                UNROLL for (int t = 0; t < TILES; t++) {
                    Sums unscaled = {};
                    mma(BLOCK_SCALES ? unscaled : sums[t], decode_run(stages[s].weights[t].w + 3 * run),
                        stages[s].x[run]);
                    if (BLOCK_SCALES) add_scaled(sums[t], unscaled, stages[s].scales, t, run);
                }
            load(stages[s], tile + DEPTH * WARPS);
        }
    }

    // The padding spreads a warp's stores over all banks.
    constexpr int ROWS = TILES * TILE_ROWS;
    extern __shared__ f32 partials[][TOKENS][ROWS + 4];
    UNROLL for (int t = 0; t < TILES; t++)
        sums[t].for_each([&](f32 sum, Position at) { partials[warp][at.column][t * TILE_ROWS + at.row] = sum; });
    __syncthreads();
    for (int i = threadIdx.x; i < least<i64>(TOKENS, p.m - first_token) * ROWS; i += THREADS) {
        f32 sum = 0;
        UNROLL for (int other = 0; other < WARPS; other++) sum += partials[other][i / ROWS][i % ROWS];
        write_result(p, first_token + i / ROWS, first_tile * TILE_ROWS + i % ROWS,
                     IS_F16 ? sum * F16_CORRECTION : sum);
    }
}
