// The FP6 product on tensor cores, transposed: decoded weights are the 16×16 operand and 8 tokens the narrow
// one. A block owns TILES tiles of rows by OCTETS × 8 tokens, and its warps take turns along K. Weights and
// activations go from memory straight to registers, DEPTH steps ahead. Limited by memory bandwidth at few
// tokens.
//
// A run is one block of scales, so with those its products are summed apart and then scaled in f32.
//
// Host defines: BLOCKS, BLOCK_SCALES, DEPTH, OCTETS, PREFETCH, T, THREADS, TILES.

#include "../simt/fp6_gemm.h"
#include "fp6_mma.h"

constexpr int WARPS = THREADS / 32;

// The four lanes of a row need the same scales, so each holds and decodes those of one tile.
DEVICE void add_scaled(f32 (&sums)[OCTETS][4], const f32 (&terms)[OCTETS][4], Vec<u32, 2> scales, int t,
                       int run) {
    UNROLL for (int half = 0; half < 2; half++) {
        f32 scale = block_scale<T>(scales.w[half], run);
        if (TILES > 1) scale = __shfl_sync(~0u, scale, t, 4);
        UNROLL for (int octet = 0; octet < OCTETS; octet++)
            UNROLL for (int i = 2 * half; i < 2 * half + 2; i++) sums[octet][i] += terms[octet][i] * scale;
    }
}

struct Stage {
    LaneWords weights[TILES];
    Vec<u32, 2> scales;
    Vec<T, 8> x[OCTETS][RUNS];
};

KERNEL(fp6_gemm, THREADS, BLOCKS) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 batches = (p.m + OCTETS * 8 - 1) / (OCTETS * 8);
    const i64 first_token = (i64)(blockIdx.x % batches) * OCTETS * 8,
              first_tile = (i64)(blockIdx.x / batches) * TILES;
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
        UNROLL for (int octet = 0; octet < OCTETS; octet++)
            UNROLL for (int run = 0; run < RUNS; run++)
                stage.x[octet][run] = load_run_activations(p, first_token + octet * 8 + lane / 4,
                                                           tile * TILE_COLUMNS + run * 32, lane);
    };
    UNROLL for (int s = 0; s < DEPTH; s++) load(stages[s], warp + s * WARPS);

    f32 sums[TILES][OCTETS][4] = {};
    for (int tile = warp; tile < k_tiles;) {
        UNROLL for (int s = 0; s < DEPTH; s++, tile += WARPS) {
            if (tile >= k_tiles) break;
            UNROLL for (int run = 0; run < RUNS; run++)
                UNROLL for (int t = 0; t < TILES; t++) {
                    f32 unscaled[OCTETS][4] = {};
                    multiply_run(BLOCK_SCALES ? unscaled : sums[t], stages[s].weights[t].w + 3 * run,
                                 [&](int octet) { return stages[s].x[octet][run]; });
                    if (BLOCK_SCALES) add_scaled(sums[t], unscaled, stages[s].scales, t, run);
                }
            load(stages[s], tile + DEPTH * WARPS);
        }
    }

    // The padding spreads a warp's stores over all banks.
    constexpr int ROWS = TILES * TILE_ROWS, TOKENS = OCTETS * 8;
    extern __shared__ f32 shares[][TOKENS][ROWS + 4];
    UNROLL for (int t = 0; t < TILES; t++)
        UNROLL for (int octet = 0; octet < OCTETS; octet++)
            UNROLL for (int i = 0; i < 4; i++)
                shares[warp][octet * 8 + lane % 4 * 2 + i % 2][t * TILE_ROWS + lane / 4 + i / 2 * 8] =
                    sums[t][octet][i];
    __syncthreads();
    for (int i = threadIdx.x; i < least<i64>(TOKENS, p.m - first_token) * ROWS; i += THREADS) {
        f32 sum = 0;
        UNROLL for (int other = 0; other < WARPS; other++) sum += shares[other][i / ROWS][i % ROWS];
        write_result(p, first_token + i / ROWS, first_tile * TILE_ROWS + i % ROWS,
                     IS_F16 ? sum * F16_CORRECTION : sum);
    }
}
