// The FP6 product by wgmma for many rows of x, transposed as in `fp6_gemm_wgmma.cu`. Each of the CONSUMERS warps owns
// a tile of rows. Limited by the tensor cores, so all here serves to keep them busy:
//
// - Weights and panels of x have a pipeline each. A stage is free as soon as it can be, and few are enough.
// - That leaves room for a whole output tile, which TMA stores while the warps start on the next.
// - The MULTICAST blocks of a cluster take the same tokens, and each fetches its share of them for all.
//
// With IN_FP8 the map of x is of the codes from `fp6_round_rows.cu`, and the weights are decoded to E4M3.
//
// Host defines: BLOCK_SCALES, COLUMN_ORDER, CONSUMERS, IN_FP8, MULTICAST, PANEL_STAGES, SHARED_BYTES, T, TOKENS.
// Host defines: WEIGHT_STAGES.

#include "fp6_row_scales.h"
#include "pipeline.h"
#include "scheduler.h"
#include "tma.h"
#include "wgmma.h"

static_assert(COLUMN_ORDER, "the tensor cores read x in its own order");

namespace mapped {

struct Params : ::Params {
    TensorMap x_map, weight_map, y_map;
    const f32* token_scales;  // Null unless IN_FP8.
};

#if IN_FP8
typedef e4m3 Factor;
#else
typedef T Factor;
#endif

constexpr int WARPGROUPS = CONSUMERS / 4;
constexpr int PANEL_COLUMNS = 128 / sizeof(Factor), PANELS = TILE_COLUMNS / PANEL_COLUMNS;
// A group of wgmma takes half a panel.
constexpr int GROUP_COLUMNS = PANEL_COLUMNS / 2, GROUP_RUNS = GROUP_COLUMNS / 32;
// The map of the weight counts in 8 bytes.
constexpr int TILE_ELEMENTS = TILE_WORDS / 2;

typedef SharedTile<Factor, TOKENS, PANEL_COLUMNS> Panel;
struct alignas(128) WeightTiles {
    u32 words[CONSUMERS][TILE_WORDS];
};
typedef Pipeline<Panel, PANEL_STAGES, CONSUMERS, 0, MULTICAST> Panels;
typedef Pipeline<WeightTiles, WEIGHT_STAGES, CONSUMERS> Weights;

struct Shared {
    SharedTile<T, TOKENS, 4 * TILE_ROWS> results[WARPGROUPS];
    Panels panels;
    Weights weights;
    f32 token_scales[WARPGROUPS][IN_FP8 ? 256 : 2];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

// The product's size in tiles of the weight.
struct Work {
    int row_tiles, k_tiles;
    // The clusters' output tiles along the tokens, and along the rows.
    u32 down, across;

    DEVICE Work(const Params& p)
        : row_tiles(((int)p.n + TILE_ROWS - 1) / TILE_ROWS), k_tiles(((int)p.k + TILE_COLUMNS - 1) / TILE_COLUMNS),
          down(((int)p.m + TOKENS - 1) / TOKENS), across((row_tiles - 1) / (CONSUMERS * MULTICAST) + 1) {}

    DEVICE const u32* ranges(const Params& p) const { return p.weight + (i64)row_tiles * k_tiles * TILE_WORDS; }

    // Calls visit(first token, first tile of rows) for the block's own.
    template <class Visit> DEVICE void for_each_output_tile(Visit visit) const {
        TileScheduler<1, MULTICAST>().for_each_tile(down, across, [&](int i, int j) {
            visit(i * TOKENS, (j * MULTICAST + (int)blockIdx.x % MULTICAST) * CONSUMERS);
        });
    }
};

DEVICE void produce(const Params& p, const Work& work, Panels::Producer panels, Weights::Producer weights) {
    bool has_waited = false;
    const CachePolicy policy(work.down == 1);
    p.x_map.prefetch_descriptor();
    p.y_map.prefetch_descriptor();
    work.for_each_output_tile([&](int first_token, int first_tile) {
        if (!has_waited) {
            UNROLL for (int k = 0; k < PREFETCH_STEPS; k++) p.weight_map.prefetch_box({first_tile, k * TILE_ELEMENTS});
            await_earlier_kernels_alone();
            has_waited = true;
        }
        // The consumers need these first, and are still some stages behind.
        const int end_tile = BLOCK_SCALES ? least(first_tile + CONSUMERS, work.row_tiles) : 0;
        UNROLL_BY(1) for (int tile = first_tile; tile < end_tile; tile += 2)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(work.ranges(p) + tile * TILE_ROWS));
        UNROLL_BY(1) for (int k = 0; k < work.k_tiles; k++) {
            WeightTiles& tiles = weights.acquire();
            p.weight_map.load_box(&tiles, {first_tile, k * TILE_ELEMENTS}, weights.expect(sizeof tiles), policy);
            weights.commit();
            UNROLL for (int column = 0; column < TILE_COLUMNS; column += PANEL_COLUMNS) {
                Panel& panel = panels.acquire();
                p.x_map.multicast<MULTICAST>(panel, {first_token, k * TILE_COLUMNS + column}, panels.expect(sizeof panel));
                panels.commit();
            }
        }
    });
    panels.drain();
}

struct ConsumerWarp {
    const Params& p;
    const Work& work;
    Shared& shared;
    const int warp, lane;
    Panels::Consumer panels;
    Weights::Consumer weights;
    RowScales<Factor> rows;
    Accumulator<TILE_ROWS, TOKENS> sums;

    DEVICE void main_loop() {
        // The tensor cores read one while the other is written.
        RegisterTile<Factor, TILE_ROWS, GROUP_COLUMNS> decoded[2];
        pin(sums = {});
        UNROLL_BY(1) for (int k = 0; k < work.k_tiles; k++) {
            LaneTile<Factor> tile;
            tile.load(weights.wait().words[warp], rows, lane);
            const Panel* panel;
            UNROLL for (int group = 0; group < 2 * PANELS; group++) {
                tile.decode(decoded[group % 2], 0, group * GROUP_RUNS);
                if (group % 2 == 0) panel = &panels.wait();
                wgmma_fence(decoded[group % 2]);
                wgmma(sums, decoded[group % 2], panel->view().part<TOKENS, GROUP_COLUMNS>(0, group % 2 * GROUP_COLUMNS));
                wgmma_commit();
                wgmma_wait<1>();
                if (group == 0) weights.release();
                if (group % 2 == 0) panels.release_previous();
            }
        }
        wgmma_wait<0>(sums);
        panels.release();
    }

    // y needs neighbouring rows of one token, so the sums are transposed on their way.
    DEVICE void stage_results() const {
        const auto results = shared.results[warp / 4].view().transposed();
        UNROLL for (int first = 0; first < TOKENS; first += 16) {
            auto slice = sums.columns<16>(first);
            slice.for_each([&](f32& sum, Position at) {
                const f32 token_scale = IN_FP8 ? shared.token_scales[warp / 4][first + at.column] : 1;
                sum = rows.finish(sum, at.lane_row, token_scale);
            });
            stmatrix(results.part<TILE_ROWS, 16>(warp % 4 * TILE_ROWS, first), slice.round<T>());
        }
        fence_async_proxy();
    }

    DEVICE void compute(int first_token, int tile) {
        const int thread = threadIdx.x % 128, barrier = 1 + warp / 4;
        rows = {};
        rows.load(p, work.ranges(p), (i64)tile * TILE_ROWS, lane);
        f32 token_scales[2];
        UNROLL for (int i = 0; IN_FP8 && i < 2; i++)
            token_scales[i] = p.token_scales[least<i64>(first_token + 128 * i + thread, p.m - 1)];
        main_loop();

        UNROLL for (int i = 0; IN_FP8 && i < 2; i++) shared.token_scales[warp / 4][128 * i + thread] = token_scales[i];
        if (thread == 0) tma_store_wait();
        // One store serves the warpgroup, so a wide row takes it all the slow way.
        if (sync_named_or<128>(barrier, rows.is_wide)) {
            const int end_token = tile < work.row_tiles ? least<i64>(first_token + TOKENS, p.m) : 0;
            UNROLL_BY(1) for (int token = first_token; token < end_token; token += 8)
                multiply_wide(p, work.k_tiles, token, tile, lane);
            return;
        }
        stage_results();
        sync_named<128>(barrier);
        if (thread == 0) p.y_map.store(shared.results[warp / 4], {first_token, tile * TILE_ROWS});
    }
};

KERNEL(fp6_gemm, 32 * CONSUMERS + 128, 1) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index();
    const Work work(p);
    shared.weights.init();
    shared.panels.init();
    shared.panels.await_init();

    if (warp >= CONSUMERS) {
        shrink_registers<WARPGROUPS == 2 ? 40 : 32>();
        if (threadIdx.x == 32 * CONSUMERS) produce(p, work, shared.panels.producer(), shared.weights.producer());
    } else {
        grow_registers<WARPGROUPS == 2 ? 232 : 160>();
        await_earlier_kernels_alone();
        ConsumerWarp own{p, work, shared, warp, lane_index(), shared.panels.consumer(), shared.weights.consumer()};
        work.for_each_output_tile([&](int token, int tile) { own.compute(token, tile + warp); });
        if (threadIdx.x % 128 == 0) tma_store_wait();
    }
}

}  // namespace mapped
