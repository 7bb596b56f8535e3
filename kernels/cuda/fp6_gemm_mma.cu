// The FP6 product by mma.sync. Beyond the teams of a block, K is split over `split_k` blocks. They add up in a cluster,
// or where there are none leave their sums for `fp6_add_splits`.
//
// Host defines: BLOCKS, TOKENS.

#include "fp6_teams.h"

namespace split {

// A block's output tile.
struct Work {
    static constexpr bool GATHERS = false;
    int rank, tokens, k_tiles;
    i64 first_token, first_row, row_tiles;

    DEVICE Work(const Params& p) {
        const u32 tile = blockIdx.x / p.split_k, down = (p.m + TOKENS - 1) / TOKENS;
        rank = blockIdx.x % p.split_k;
        first_token = (i64)(tile % down) * TOKENS, first_row = (i64)(tile / down) * BLOCK_ROWS;
        tokens = least<i64>(TOKENS, p.m - first_token);
        k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS, row_tiles = (p.n + TILE_ROWS - 1) / TILE_ROWS;
    }

    DEVICE const u32* ranges(const Params& p) const { return p.weight + row_tiles * k_tiles * TILE_WORDS; }
    DEVICE const Params& for_token(const Params& p, int) const { return p; }
};

KERNEL(fp6_gemm, BLOCK_THREADS, BLOCKS) {
    Shared& shared = shared_storage<Shared>();
    const Work work(p);
    Warp<Work> own{p, work, shared};
    // The first weights are on their way while the kernel before drains.
    own.prefetch_weights();
    await_earlier_kernels_alone();
    own.main_loop();
    __syncthreads();
    own.leave_partials();
    if (p.sums || p.split_k == 1) {
        __syncthreads();
        return add_partials(p, work, shared, 1);
    }
    cluster_arrive();
    cluster_wait();
    add_partials(p, work, shared, p.split_k);
    // No block may leave while another reads its sums.
    cluster_arrive();
    cluster_wait();
}

KERNEL(fp6_add_splits, 256, 1) {
    await_earlier_kernels_alone();
    const i64 at = (i64)blockIdx.x * 256 + threadIdx.x;
    if (at >= p.m * p.n) return;
    f32 total = 0;
    UNROLL_BY(4) for (u32 rank = 0; rank < p.split_k; rank++) total += p.sums[rank * p.m * p.n + at];
    write(p.y[at / p.n] + at % p.n, total);
}

}  // namespace split
