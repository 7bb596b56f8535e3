// Which output tiles a block computes, and how a cluster that has split K adds up. The host side is scheduler.rs.

#pragma once

#include "register_tile.h"

// With a SPLIT_K of 1 blocks are persistent: each takes every gridDim.x-th tile, so the loads of the next run under
// the epilogue of the last. Otherwise each tile has a cluster of SPLIT_K blocks, and the grid must have enough.
// Each warp keeps its own scheduler, and all find the same tiles. So do the persistent blocks of a cluster of SHARERS.
template <int SPLIT_K, int SHARERS = 1> class TileScheduler {
    // Tiles go through bands this many high, so that those under way at once share their operands in L2.
    static constexpr u32 BAND = 8, NONE = ~0u;
    u32 next = blockIdx.x / (SPLIT_K * SHARERS);

  public:
    static DEVICE int rank() { return blockIdx.x % SPLIT_K; }

    // This block's part of `steps` along K, which is not empty if there are at least SPLIT_K.
    static DEVICE int first_step(int steps) { return steps * rank() / SPLIT_K; }
    static DEVICE int end_step(int steps) { return steps * (rank() + 1) / SPLIT_K; }

    // Calls visit(i, j) for the block's share of `down` × `across` tiles. A grouped product calls it for each group,
    // whose tiles are dealt out from where the last group's ended. There are at most 2^30 in all.
    template <class Visit> DEVICE void for_each_tile(u32 down, u32 across, Visit visit) {
        while (next < down * across) {
            const u32 first = next / (BAND * across) * BAND, within = next % (BAND * across);
            const u32 height = least(BAND, down - first);
            visit((int)(first + within % height), (int)(within / height));
            if (SPLIT_K > 1) {
                next = NONE;
                return;
            }
            next += gridDim.x / SHARERS;
        }
        next -= down * across;
    }
};

// Adds up the blocks' accumulators through distributed shared memory, in the order of their ranks. It works in slices
// of four core matrices, which are dealt round the cluster so that every warp of every block has some to finish.
// It may share a union with a pipeline's stages. Threads that take no part must have exited.
template <int SPLIT_K, int WARP_COUNT, int ROWS, int COLUMNS> struct SplitK {
    static constexpr int WIDTH = 256 / ROWS, SLICES = COLUMNS / WIDTH, TURNS = (SLICES + SPLIT_K - 1) / SPLIT_K;
    static_assert(WIDTH >= 8 && COLUMNS % WIDTH == 0, "an accumulator is made of whole slices");
    typedef Accumulator<ROWS, WIDTH> Slice;

    // For each slice that a warp of this block finishes, every block's part of it.
    f32 partials[SPLIT_K > 1 ? WARP_COUNT : 1][SPLIT_K > 1 ? TURNS : 1][SPLIT_K][2][32][4];

    DEVICE void exchange(const Accumulator<ROWS, COLUMNS>& sums, int warp) {
        if constexpr (SPLIT_K > 1) {
            // Every block must have finished with its stages.
            cluster_arrive();
            cluster_wait();
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                const Slice own = sums.template columns<WIDTH>(slice * WIDTH);
                auto* to = in_block(partials[warp][slice / SPLIT_K][TileScheduler<SPLIT_K>::rank()],
                                    (warp * SLICES + slice) % SPLIT_K);
                UNROLL for (int n = 0; n < 8; n += 4)
                    write<f32, 4>(to[n / 4][lane_index()], {own[n], own[n + 1], own[n + 2], own[n + 3]});
            }
            cluster_arrive();
            cluster_wait();
        }
    }

    // After exchange(), calls epilogue(Slice&, its first column) for the slices that are this warp's to finish.
    template <class Epilogue>
    DEVICE void for_each_slice(const Accumulator<ROWS, COLUMNS>& sums, int warp, Epilogue epilogue) const {
        const int first = (TileScheduler<SPLIT_K>::rank() + warp * SLICES * (SPLIT_K - 1)) % SPLIT_K;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int slice = first + turn * SPLIT_K;
            if (slice >= SLICES) break;
            Slice total = {};
            if constexpr (SPLIT_K == 1) {
                total = sums.template columns<WIDTH>(turn * WIDTH);
            } else {
                UNROLL for (int part = 0; part < 2 * SPLIT_K; part++) {
                    const auto four = Vec<f32, 4>::load(partials[warp][turn][part / 2][part % 2][lane_index()]);
                    UNROLL for (int n = 0; n < 4; n++) total[part % 2 * 4 + n] += four[n];
                }
            }
            epilogue(total, slice * WIDTH);
        }
    }
};
