// Decodes some rows of a packed weight to T, a 16-bit type, and scales them. Each 32 lanes take a tile, and pass it
// through shared memory so that they store whole lines. Limited by those stores.
// Guaranteed by choose: the result is dense and aligned, and 8 divides K.
//
// Host defines: BLOCK_SCALES, T, THREADS.

#include "fp6.h"

struct Params {
    const u32* tiles;  // From the first of these rows on.
    const f32* scales;  // One for each row, or null.
    T* widened;
    i64 rows, k;
};

constexpr int WARPS = THREADS / LANES, VECTORS_ACROSS = TILE_COLUMNS / 8;

KERNEL(fp6_widen, THREADS, 1) {
    await_earlier_kernels();
    const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    const i64 across = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS, tile = (i64)blockIdx.x * WARPS + warp;
    const i64 top = tile / across * TILE_ROWS, left = tile % across * TILE_COLUMNS;
    const u32* packed = p.tiles + (top < p.rows ? tile : 0) * TILE_WORDS;
    const LaneWords words = LaneWords::load(packed, lane);
    const auto scales = load_lane_scales(packed, lane);
    f32 row_scales[2];
    UNROLL for (int half = 0; half < 2; half++)
        row_scales[half] = !BLOCK_SCALES && p.scales ? p.scales[least(top + lane / 4 + 8 * half, p.rows - 1)] : 1;

    // The padding moves each row to other banks.
    alignas(16) __shared__ u32 staged[WARPS][TILE_ROWS][TILE_COLUMNS / 2 + 4];
    UNROLL for (int run = 0; run < RUNS; run++) {
        u32 quads[4];
        split_run(words.w + 3 * run, quads);
        UNROLL for (int half = 0; half < 2; half++) {
            const f32 scale = BLOCK_SCALES ? block_scale<T>(scales.w[half], run) : row_scales[half];
            UNROLL for (int quad = 0; quad < 4; quad++) {
                const Vec<f16, 2> pair = {{widen_pair(quads[quad], half)}};
                const f32 values[2] = {pair[0] * F16_CORRECTION * scale, pair[1] * F16_CORRECTION * scale};
                staged[warp][lane / 4 + 8 * half][run * 16 + quad_column(lane, quad) / 2] = Vec<T, 2>::round(values).w[0];
            }
        }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < TILE_ROWS * VECTORS_ACROSS / LANES; i++) {
        const int row = (i * LANES + lane) / VECTORS_ACROSS, column = lane % VECTORS_ACROSS * 8;
        if (top + row < p.rows && left + column < p.k)
            Vec<u32, 4>::load(&staged[warp][row][column / 2]).store((u32*)(p.widened + (top + row) * p.k + left + column));
    }
}
