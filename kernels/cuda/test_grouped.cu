// A test of the scheduler and of a pipeline that gathers: y[r] = x[sources[r]] · weights[g]ᵀ, for each row r from
// ends[g − 1] to ends[g]. Two warpgroups consume, and the third produces.
//
// Host defines: SPLIT, STAGES.

#include "pipeline.h"
#include "scheduler.h"
#include "tma.h"
#include "wgmma.h"

struct Params {
    TensorMap weights;
    const bf16* x;
    const u32 *sources, *ends;
    f32* y;
    int groups, n, k;
};

constexpr int TILE_M = 128, TILE_N = 128, TILE_K = 64, CONSUMERS = 8;

struct Stage {
    SharedTile<bf16, TILE_M, TILE_K> x;
    SharedTile<bf16, TILE_N, TILE_K> weights;
};

union Shared {
    Pipeline<Stage, STAGES, CONSUMERS, 128> pipeline;
    SplitK<SPLIT, CONSUMERS, 16, TILE_N> reduction;
};

// Calls visit(group, first row, the group's end, first column).
template <class Visit> DEVICE void for_each_output_tile(const Params& p, Visit visit) {
    TileScheduler<SPLIT> scheduler;
    for (int group = 0, start = 0; group < p.groups; start = p.ends[group++]) {
        const int end = p.ends[group];
        scheduler.for_each_tile((end - start + TILE_M - 1) / TILE_M, (p.n + TILE_N - 1) / TILE_N,
                                [&](int i, int j) { visit(group, start + i * TILE_M, end, j * TILE_N); });
    }
}

KERNEL(test_grouped, 384, 1) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index(), steps = (p.k + TILE_K - 1) / TILE_K;
    const int first_step = TileScheduler<SPLIT>::first_step(steps), end_step = TileScheduler<SPLIT>::end_step(steps);
    shared.pipeline.init();
    __syncthreads();
    await_earlier_kernels();

    if (warp >= CONSUMERS) {
        auto producer = shared.pipeline.producer();
        for_each_output_tile(p, [&](int group, int row, int end, int column) {
            for (int k = first_step * TILE_K; k < end_step * TILE_K; k += TILE_K) {
                Stage& stage = producer.acquire();
                if (threadIdx.x % 128 == 0)
                    p.weights.load(stage.weights, {group, column, k}, producer.expect(sizeof stage.weights));
                cp_async<128>(stage.x, threadIdx.x % 128, [&](int i, int j) {
                    return row + i < end && k + j < p.k ? p.x + p.sources[row + i] * p.k + k + j : nullptr;
                });
                producer.commit();
            }
        });
        finish_copies();
    } else {
        auto consumer = shared.pipeline.consumer();
        for_each_output_tile(p, [&](int, int row, int end, int column) {
            Accumulator<16, TILE_N> sums = {};
            pin(sums);
            UNROLL_BY(1) for (int step = first_step; step < end_step; step++) {
                const Stage& stage = consumer.wait();
                wgmma_fence();
                wgmma(sums, stage.x.view().part<64, TILE_K>(warp / 4 * 64, 0), stage.weights.view());
                wgmma_commit();
                wgmma_wait<1>();
                consumer.release_previous();
            }
            wgmma_wait<0>(sums);
            consumer.release();
            shared.reduction.exchange(sums, warp);
            shared.reduction.for_each_slice(sums, warp, [&](auto& slice, int first) {
                slice.for_each([&](f32 sum, Position at) {
                    const int m = row + 16 * warp + at.row, n = column + first + at.column;
                    if (m < end && n < p.n) p.y[m * p.n + n] = sum;
                });
            });
        });
    }
}
