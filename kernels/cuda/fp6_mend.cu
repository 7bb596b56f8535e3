// Multiplies again the tiles of rows whose block scales lie beyond the range of T or E4M3, so that `fp6_widen.cu` was
// not exact. A block looks at THREADS rows for a share of the tokens. Mostly it finds none, and this costs only the
// launch.
//
// Host defines: IN_FP8, T, THREADS.

#include "../simt/fp6_range.h"
#include "fp6_mma.h"

DEVICE bool is_beyond_t(u32 range) { return IN_FP8 ? is_beyond_e4m3(range) : is_beyond<T>(range); }

KERNEL(fp6_mend, THREADS, 1) {
    await_earlier_kernels();
    const int k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS, lane = lane_index();
    const i64 row_tiles = (p.n + TILE_ROWS - 1) / TILE_ROWS, groups = (p.n + THREADS - 1) / THREADS;
    const u32* ranges = p.weight + row_tiles * k_tiles * TILE_WORDS;
    const i64 first_row = blockIdx.x % groups * THREADS, end = least(first_row + THREADS, p.n);
    if (!__syncthreads_or(first_row + threadIdx.x < end && is_beyond_t(ranges[first_row + threadIdx.x]))) return;

    const i64 warp = (blockIdx.x / groups * THREADS + threadIdx.x) / LANES;
    const i64 warps = gridDim.x / groups * THREADS / LANES;
    for (i64 row = first_row; row < end; row += TILE_ROWS) {
        if (!__any_sync(~0u, is_beyond_t(ranges[row + lane % TILE_ROWS]))) continue;
        for (i64 token = 8 * warp; token < p.m; token += 8 * warps)
            multiply_wide(p, k_tiles, token, row / TILE_ROWS, lane);
    }
}
