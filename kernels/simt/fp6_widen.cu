// Decodes some rows of a packed weight to T, a 16-bit type, and scales them. With a T of u8 it makes E4M3 codes, and a
// scale for each row. Each 32 lanes take a tile, and pass it through shared memory so that they store whole lines.
// Limited by those stores.
// Guaranteed by choose: the result is dense, in rows of aligned 16 bytes.
//
// Host defines: BLOCK_SCALES, T, THREADS.

#include "fp6.h"

struct Params {
    // These three start at the first of the rows.
    const u32* tiles;
    const f32* scales;  // Null with block scales, and for a result without them.
    const u32* ranges;
    T* widened;
    f32* fp8_scales;
    i64 rows, k;
};

constexpr bool MAKES_FP8 = same_type<T, u8>;
constexpr int WARPS = THREADS / LANES, WIDTH = 16 / sizeof(T), VECTORS_ACROSS = TILE_COLUMNS / WIDTH;

// 2^exponent, or if f32 lacks that, some number that is not negative.
DEVICE f32 power_of_two(int exponent) { return __uint_as_float((u32)(exponent + 127) % 255 << 23); }

KERNEL(fp6_widen, THREADS, 1) {
    await_earlier_kernels();
    const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    const i64 across = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS, tile = (i64)blockIdx.x * WARPS + warp;
    const i64 top = tile / across * TILE_ROWS, left = tile % across * TILE_COLUMNS;
    const u32* packed = p.tiles + (top < p.rows ? tile : 0) * TILE_WORDS;
    const LaneWords words = LaneWords::load(packed, lane);
    const auto scales = load_lane_scales(packed, lane);
    f32 row_scales[2];
    int top_scales[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const i64 row = least(top + lane / 4 + 8 * half, p.rows - 1);
        row_scales[half] = !BLOCK_SCALES && p.scales ? p.scales[row] : 1;
        if (!MAKES_FP8) continue;
        top_scales[half] = BLOCK_SCALES ? (int)(p.ranges[row] & 255) - FP8_HEADROOM : 0;
        if (left == 0 && lane % 4 == 0 && top + lane / 4 + 8 * half < p.rows)
            p.fp8_scales[row] = BLOCK_SCALES ? power_of_two(top_scales[half] - 127) : row_scales[half];
    }

    // The padding moves each row to other banks.
    alignas(16) __shared__ T staged[WARPS][TILE_ROWS][TILE_COLUMNS + WIDTH];
    UNROLL for (int run = 0; run < RUNS; run++) {
        u32 quads[4];
        split_run(words.w + 3 * run, quads);
        UNROLL for (int half = 0; half < 2; half++) {
            f32 scale = BLOCK_SCALES ? block_scale<T>(scales.w[half], run) : row_scales[half];
            if (MAKES_FP8)
                scale = BLOCK_SCALES ? power_of_two((scales.w[half] >> 8 * run & 255) - top_scales[half]) : 1;
            UNROLL for (int quad = 0; quad < 4; quad++) {
                const Vec<f16, 2> pair = {{widen_pair(quads[quad], half)}};
                const f32 values[2] = {pair[0] * F16_CORRECTION * scale, pair[1] * F16_CORRECTION * scale};
                T* to = &staged[warp][lane / 4 + 8 * half][run * 32 + quad_column(lane, quad)];
                if (MAKES_FP8) *(u16*)to = round_to_fp8_pair(values[0], values[1], 3);
                else write(to, values);
            }
        }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < TILE_ROWS * VECTORS_ACROSS / LANES; i++) {
        const int row = (i * LANES + lane) / VECTORS_ACROSS, column = lane % VECTORS_ACROSS * WIDTH;
        if (top + row < p.rows && left + column < p.k)
            Vec<T, WIDTH>::load(&staged[warp][row][column]).store(p.widened + (top + row) * p.k + left + column);
    }
}
