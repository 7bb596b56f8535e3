// The grouped FP6 product by mma.sync. A block has all of K for one piece of a group.
// Limited by reading the weights of the groups that have rows, or with many rows by the tensor cores.
//
// Host defines: BLOCKS, TOKENS.

#include "../simt/fp6_groups.h"
#include "fp6_teams.h"

namespace grouped {

struct Work : Piece {
    static constexpr bool GATHERS = true;
    static constexpr int rank = 0;
    const int k_tiles = (product.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const i64 row_tiles = product.n / TILE_ROWS;

    DEVICE const u32* ranges(const ::Params&) const { return group_ranges; }
    DEVICE ::Params for_token(const ::Params&, int token) const { return Piece::for_token(token); }
};

KERNEL(fp6_grouped, split::BLOCK_THREADS, BLOCKS) {
    await_earlier_kernels_alone();
    with_own_piece<TOKENS, split::BLOCK_ROWS>(p, [](const Piece& piece) {
        split::Shared& shared = shared_storage<split::Shared>();
        const split::Params unsplit = {piece.product, nullptr, 1};
        const Work work{piece};
        split::Warp<Work> own{unsplit, work, shared};
        own.main_loop();
        __syncthreads();
        own.leave_partials();
        __syncthreads();
        split::add_partials(unsplit, work, shared, 1);
    });
    check_ends(p.fault, p.ends, p.groups, p.rows);
}

}  // namespace grouped
