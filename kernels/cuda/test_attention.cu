// A test of chained products and of TMA's stores: out = softmax(scale · q·kᵀ) · v, for tensors of batch, head,
// position and HEAD_WIDTH. One warpgroup consumes, and one thread produces.
//
// Host defines: HEAD_WIDTH, T.

#include "pipeline.h"
#include "scheduler.h"
#include "tma.h"
#include "wgmma.h"

struct Params {
    TensorMap q, k, v, out;
    int batches, heads, queries, keys;
    f32 scale;
};

constexpr int TILE = 64, CONSUMERS = 4;
typedef SharedTile<T, TILE, HEAD_WIDTH> Tile;

struct Stage {
    Tile k, v;
};

struct Shared {
    Pipeline<Tile, 1, CONSUMERS> queries;
    Pipeline<Stage, 2, CONSUMERS> keys;
    SharedTile<T, 16, HEAD_WIDTH> out[CONSUMERS];
};

// Calls visit(batch, head, first query).
template <class Visit> DEVICE void for_each_output_tile(const Params& p, Visit visit) {
    TileScheduler<1>().for_each_tile((p.queries + TILE - 1) / TILE, p.batches * p.heads,
                                     [&](int i, int j) { visit(j / p.heads, j % p.heads, i * TILE); });
}

// A warp's 16 queries, with the greatest score so far and the lane's share of the total for each of its two rows.
struct OnlineSoftmax {
    Accumulator<16, HEAD_WIDTH> out = {};
    f32 greatest[2] = {-INFINITE, -INFINITE}, total[2] = {};
    Reducer<4, 32 * CONSUMERS> lanes_of_a_row;

    DEVICE void add(const Tile& q, const Stage& stage, int keys, f32 scale) {
        Accumulator<16, TILE> scores;
        wgmma_fence(scores);
        wgmma<true>(scores, q.view(), stage.k.view());
        wgmma_commit();
        wgmma_wait<0>(scores);

        f32 next[2] = {greatest[0], greatest[1]}, decay[2];
        scores.for_each([&](f32& score, Position at) {
            score = at.column < keys ? score * scale : -INFINITE;
            next[at.lane_row] = fmaxf(next[at.lane_row], score);
        });
        UNROLL for (int row = 0; row < 2; row++) {
            next[row] = lanes_of_a_row.max(next[row]);
            decay[row] = fast_exp(greatest[row] - next[row]);
            greatest[row] = next[row];
            total[row] *= decay[row];
        }
        scores.for_each([&](f32& score, Position at) {
            score = fast_exp(score - next[at.lane_row]);
            total[at.lane_row] += score;
        });
        out.for_each([&](f32& sum, Position at) { sum *= decay[at.lane_row]; });

        auto weights = scores.round<T>();
        wgmma_fence(out, weights);
        wgmma(out, weights, stage.v.view().transposed());
        wgmma_commit();
        wgmma_wait<0>(out);
    }

    DEVICE RegisterTile<T, 16, HEAD_WIDTH> finish() {
        lanes_of_a_row.sum(total);
        out.for_each([&](f32& sum, Position at) { sum *= fast_reciprocal(total[at.lane_row]); });
        return out.round<T>();
    }
};

KERNEL(test_attention, 32 * CONSUMERS + 32, 1) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index();
    shared.queries.init();
    shared.keys.init();
    __syncthreads();
    await_earlier_kernels();

    if (warp == CONSUMERS) {
        if (lane_index() > 0) return;
        auto queries = shared.queries.producer();
        auto keys = shared.keys.producer();
        for_each_output_tile(p, [&](int batch, int head, int query) {
            Tile& q = queries.acquire();
            p.q.load(q, {batch, head, query, 0}, queries.expect(sizeof q));
            queries.commit();
            for (int key = 0; key < p.keys; key += TILE) {
                Stage& stage = keys.acquire();
                Barrier& full = keys.expect(sizeof stage);
                p.k.load(stage.k, {batch, head, key, 0}, full);
                p.v.load(stage.v, {batch, head, key, 0}, full);
                keys.commit();
            }
        });
    } else {
        auto queries = shared.queries.consumer();
        auto keys = shared.keys.consumer();
        for_each_output_tile(p, [&](int batch, int head, int query) {
            const Tile& q = queries.wait();
            OnlineSoftmax softmax;
            UNROLL_BY(1) for (int key = 0; key < p.keys; key += TILE) {
                softmax.add(q, keys.wait(), p.keys - key, p.scale);
                keys.release();
            }
            queries.release();
            stmatrix(shared.out[warp].view(), softmax.finish());
            fence_async_proxy();
            __syncwarp();
            if (lane_index() == 0) {
                p.out.store(shared.out[warp], {batch, head, query + 16 * warp, 0});
                tma_store_wait();
            }
            __syncwarp();
        });
    }
}
