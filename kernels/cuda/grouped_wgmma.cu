// The grouped products by wgmma. Blocks are persistent. One warpgroup produces: by TMA, or by cp.async where rows are
// gathered or a group ends within a step. Two consume, each 64 rows of the tile. A warp leaves its sums in shared memory
// for TMA to store while it starts on the next tile. Limited by the tensor cores, or with few rows by reading `b`.
//
// Host defines: A_GATHERS, OUTER, SHARED_BYTES, STAGED_COLUMNS, STAGES, T, TILE_M, TILE_N, USES_C_MAP.

#include "grouped_tiles.h"
#include "pipeline.h"
#include "tma.h"
#include "wgmma.h"

namespace mapped {

struct Params : ::Params {
    TensorMap a_map, b_map, c_map;
};

constexpr int CONSUMERS = TILE_M / 16, GATHERERS = OUTER || A_GATHERS ? 128 : 0;
typedef Strips<128> Factors;
typedef Pipeline<Factors::Stage, STAGES, CONSUMERS, GATHERERS> Stages;
typedef SharedTile<T, 16, STAGED_COLUMNS> Staging;
typedef Accumulator<16, TILE_N> Sums;

struct Shared {
    Stages pipeline;
    Staging staging[CONSUMERS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

DEVICE void produce(const Params& p, Stages::Producer producer) {
    for_each_output_tile(p, [&](const Tile& tile) {
        Factors factors(p, tile);
        auto& a = factors.a;
        auto& b = factors.b;
        UNROLL_BY(1) for (int step = tile.steps(); step > 0; step--) {
            Factors::Stage& stage = producer.acquire();
            if (threadIdx.x % 128 == 0) {
                Barrier& full = producer.expect(a.is_a_box() * sizeof stage.a + b.is_a_box() * sizeof stage.b);
                if (b.is_a_box()) p.b_map.load(stage.b, {b.matrix, b.row, b.column}, full);
                if (a.is_a_box()) p.a_map.load(stage.a, {a.matrix, a.row, a.column}, full);
            }
            if (!a.is_a_box()) a.start_copy(stage.a);
            if (!b.is_a_box()) b.start_copy(stage.b);
            producer.commit();
            a.advance();
            b.advance();
        }
    });
    if (GATHERERS > 0) finish_copies();
}

DEVICE void store_sums(const Sums& sums, const Params& p, const Tile& tile, int top, Staging& staging) {
    UNROLL for (int first = 0; first < TILE_N; first += STAGED_COLUMNS) {
        const auto rounded = sums.columns<STAGED_COLUMNS>(first).round<T>();
        if (lane_index() == 0) tma_store_wait();
        __syncwarp();
        stmatrix(staging.view(), rounded);
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) p.c_map.store(staging, {OUTER ? tile.index : 0, top, tile.left + first});
    }
}

DEVICE void consume(const Params& p, Stages::Consumer consumer, int warp, Staging& staging) {
    for_each_output_tile(p, [&](const Tile& tile) {
        const int first_row = warp / 4 * 64, top = tile.top + 16 * warp;
        if (tile.top + first_row >= tile.bottom) {
            UNROLL_BY(1) for (int step = tile.steps(); step > 0; step--) {
                consumer.wait();
                __syncwarp();
                consumer.release();
            }
            return;
        }
        Sums sums = {};
        pin(sums);
        UNROLL_BY(1) for (int step = tile.steps(); step > 0; step--) {
            const Factors::Stage& stage = consumer.wait();
            wgmma_fence();
            wgmma(sums, Factors::A::view(stage.a).part<64, TILE_K>(first_row, 0), Factors::B::view(stage.b));
            wgmma_commit();
            wgmma_wait<1>();
            consumer.release_previous();
        }
        wgmma_wait<0>(sums);
        consumer.release();
        add_bias(sums, p, tile, tile.left);
        // TMA knows where `c` ends, but not where a group does.
        if (USES_C_MAP && (OUTER || top + 16 <= tile.bottom)) store_sums(sums, p, tile, top, staging);
        else write_sums(sums, p, tile, top, tile.left);
    });
    if (lane_index() == 0) tma_store_wait();
}

KERNEL(grouped, 32 * CONSUMERS + 128, 1) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index();
    shared.pipeline.init();
    __syncthreads();
    await_earlier_kernels_alone();
    if (warp < CONSUMERS) {
        grow_registers<200>();
        consume(p, shared.pipeline.consumer(), warp, shared.staging[warp]);
        check_ends(p.fault, p.ends, p.groups, p.rows);
    } else {
        shrink_registers<104>();
        if (GATHERERS > 0 || threadIdx.x % 128 == 0) produce(p, shared.pipeline.producer());
    }
}

}  // namespace mapped
