// Attention by wgmma. Blocks are persistent. One warp produces by TMA, with a pipeline for the own tiles and one for
// each streamed tensor. Each consumer warpgroup owns 64 rows. In the forward pass it takes the softmax of one step
// while the tensor cores add up the last, and the warpgroups take turns at them. Limited by the tensor cores, or with
// narrow heads by the exponentials.
//
// Host defines: PASS, SHARED_BYTES, STAGES, STEP, T, WARPS, HEAD_WIDTH.

#include "attention_warp.h"
#include "pipeline.h"
#include "tma.h"
#include "wgmma.h"

namespace mapped {

struct Params : ::Params {
    TensorMap own_first, own_second, first, second;
};

constexpr int WARPGROUPS = WARPS / 4;

template <bool HAS_STATISTICS> struct First {
    StreamedTile tile;
    Statistic statistics[STEP];
};

template <> struct First<false> {
    StreamedTile tile;
    static constexpr Statistic* statistics = nullptr;
};

struct Shared {
    Pipeline<OwnTiles, 1, WARPS> own;
    Pipeline<First<OWNS_KEYS>, STAGES, WARPS> firsts;
    Pipeline<StreamedTile, STAGES, WARPS> seconds;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

// Tiles come with the longest first, so dealing them back and forth evens out the blocks.
template <class Visit> DEVICE void for_each_tile(const Params& p, Visit visit) {
    const u32 count = p.batch * p.units * p.tiles;
    UNROLL_BY(1) for (u32 first = 0, own = blockIdx.x; first + own < count;
        first += gridDim.x, own = gridDim.x - 1 - own)
        visit(Work(p, first + own));
}

DEVICE void produce(const Params& p, Shared& shared) {
    auto own = shared.own.producer();
    auto firsts = shared.firsts.producer();
    auto seconds = shared.seconds.producer();
    for_each_tile(p, [&](const Work& work) {
        Query at = work.start();
        UNROLL_BY(1) for (int step = lane_index() == 0 ? 0 : work.steps; step < work.steps; step++) {
            auto& first = firsts.acquire();
            Barrier& full = firsts.expect(sizeof first.tile + OWNS_KEYS * STEP * sizeof(Statistic));
            p.first.load(first.tile, {at.batch, at.head, at.index, 0}, full);
            if (OWNS_KEYS) load_bytes(first.statistics, at.statistic(p), STEP * sizeof(Statistic), full);
            firsts.commit();
            if (step == 0) {
                OwnTiles& tiles = own.acquire();
                Barrier& landed = own.expect(sizeof tiles);
                const int corner[4] = {work.batch, OWNS_KEYS ? work.kv_head : work.first_head, work.top, 0};
                p.own_first.load(tiles[0], corner, landed);
                if (DIFFERENTIATES) p.own_second.load(tiles[DIFFERENTIATES], corner, landed);
                own.commit();
            }
            StreamedTile& second = seconds.acquire();
            p.second.load(second, {at.batch, at.head, at.index, 0}, seconds.expect(sizeof second));
            seconds.commit();
            work.advance(at);
        }
        __syncwarp();
    });
}

struct Cores {
    int warpgroup;

    DEVICE void multiply(Scores& scores, const SharedTile<T, ROWS, HEAD_WIDTH>& own, const StreamedTile& others) const {
        wgmma_fence(scores);
        wgmma<true>(scores, own.view().part<64, HEAD_WIDTH>(64 * warpgroup, 0), others.view());
        wgmma_commit();
    }

    DEVICE void multiply(Scores& scores, const RegisterTile<T, 16, HEAD_WIDTH>& own, const StreamedTile& others) const {
        wgmma_fence(scores);
        wgmma<true>(scores, own, others.view());
        wgmma_commit();
    }

    DEVICE void add(Sums& sums, RegisterTile<T, 16, STEP> weights, const StreamedTile& others) const {
        wgmma_fence(sums, weights);
        wgmma(sums, weights, others.view().transposed());
        wgmma_commit();
    }

    DEVICE void add(Sums& sums, const Scores& weights, const StreamedTile& others) const {
        add(sums, weights.round<T>(), others);
    }
    template <int PENDING, class Finished> DEVICE void wait(Finished& finished) const { wgmma_wait<PENDING>(finished); }

    DEVICE void await_turn() const { sync_named<256>(1 + warpgroup); }
    DEVICE void pass_turn() const { arrive_named<256>(warpgroup + 1 == WARPGROUPS ? 1 : warpgroup + 2); }
};

// Queries that fit the registers leave their tile to the next ones at once, and are not read again for every step.
constexpr bool HOLDS_QUERIES = WARPGROUPS == 2 && HEAD_WIDTH <= 128;

template <class Consumer> DEVICE decltype(auto) take_queries(Consumer& own, int warp) {
    if constexpr (HOLDS_QUERIES) {
        auto queries = ldmatrix<OPERAND_A>(own.wait()[0].view().template part<16, HEAD_WIDTH>(16 * warp, 0));
        wgmma_fence(queries);
        __syncwarp();
        own.release();
        return queries;
    } else return own.wait()[0];
}

DEVICE void consume(const Params& p, Shared& shared, int warp) {
    auto own = shared.own.consumer();
    auto firsts = shared.firsts.consumer();
    auto seconds = shared.seconds.consumer();
    Cores cores = {warp / 4};
    if (PASS == FORWARD && cores.warpgroup == WARPGROUPS - 1) cores.pass_turn();
    for_each_tile(p, [&](const Work& work) {
        Query at = work.start();
        if constexpr (PASS == FORWARD) {
            Softmax softmax(p, work, warp);
            firsts.assume_uniform(), seconds.assume_uniform();
            if (work.steps > 0) {
                const auto& queries = take_queries(own, warp);
                Scores scores;
                const StreamedTile& first_keys = firsts.wait().tile;
                cores.await_turn();
                cores.multiply(scores, queries, first_keys);
                cores.pass_turn();
                auto edges = softmax.edges(at.index);
                cores.wait<0>(scores);
                firsts.release();
                softmax.weigh(scores, at.index, edges);
                UNROLL_BY(1) for (int step = 1; step < work.steps; step++) {
                    auto weights = scores.round<T>();
                    pin(weights);
                    work.advance(at);
                    const StreamedTile &keys = firsts.wait().tile, &values = seconds.wait();
                    cores.await_turn();
                    cores.multiply(scores, queries, keys);
                    cores.add(softmax.sums, weights, values);
                    cores.pass_turn();
                    edges = softmax.edges(at.index);
                    cores.wait<1>(scores);
                    firsts.release();
                    softmax.weigh(scores, at.index, edges);
                    pin(scores);
                    // Were the wait not behind a branch, ptxas would move it ahead of the softmax.
                    if (softmax.needs_rescaling()) {
                        cores.wait<0>(softmax.sums);
                        softmax.rescale();
                    }
                    cores.wait<0>(softmax.sums);
                    seconds.release();
                }
                if (!HOLDS_QUERIES) own.release();
                cores.add(softmax.sums, scores, seconds.wait());
                cores.wait<0>(softmax.sums);
                seconds.release();
            }
            softmax.finish();
        } else {
            Gradients<Cores> gradients(p, work, warp);
            if (work.steps > 0) {
                const OwnTiles& tiles = own.wait();
                UNROLL_BY(1) for (int step = 0; step < work.steps; step++, work.advance(at)) {
                    const auto& first = firsts.wait();
                    gradients.add(cores, tiles, first.tile, seconds.wait(), first.statistics, at.index);
                    firsts.release();
                    seconds.release();
                }
                own.release();
            }
            gradients.finish();
        }
    });
    if (PASS == FORWARD && cores.warpgroup == 0) cores.await_turn();
}

KERNEL(attention, 32 * WARPS + 128, 1) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index();
    shared.own.init();
    shared.firsts.init();
    shared.seconds.init();
    __syncthreads();
    await_earlier_kernels();
    if (warp < WARPS) {
        grow_registers<WARPGROUPS == 2 ? 240 : 160>();
        consume(p, shared, warp);
    } else {
        shrink_registers<WARPGROUPS == 2 ? 24 : 32>();
        if (warp == WARPS) produce(p, shared);
    }
}

}  // namespace mapped
