// The grouped products by mma.sync. Blocks are persistent. Eight warps lie two by four over a tile, and all copy its
// operands by cp.async, STAGES − 1 steps ahead. Limited by the tensor cores, or with few rows by reading `b`.
//
// Host defines: STAGES, TILE_M, TILE_N.

#include "grouped_tiles.h"
#include "mma.h"

constexpr int WARP_M = TILE_M / 2, WARP_N = TILE_N / 4;
typedef Strips<256> Factors;

KERNEL(grouped, 256, 1) {
    auto& stages = shared_storage<Factors::Stage[STAGES]>();
    const int row = warp_index() / 4 * WARP_M, column = warp_index() % 4 * WARP_N;
    await_earlier_kernels_alone();
    for_each_output_tile(p, [&](const Tile& tile) {
        Factors factors(p, tile);
        Accumulator<WARP_M, WARP_N> sums = {};
        UNROLL_BY(1) for (int step = 1 - STAGES; step < tile.steps(); step++) {
            // After this, the step's operands are there, and no warp still reads those of the one before.
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            if (const int ahead = step + STAGES - 1; ahead < tile.steps()) {
                factors.a.start_copy(stages[ahead % STAGES].a);
                factors.b.start_copy(stages[ahead % STAGES].b);
                factors.a.advance();
                factors.b.advance();
            }
            cp_async_commit();
            if (step < 0 || tile.top + row >= tile.bottom) continue;
            const auto a = Factors::A::view(stages[step % STAGES].a);
            const auto b = Factors::B::view(stages[step % STAGES].b);
            UNROLL for (int k = 0; k < TILE_K; k += 16)
                mma(sums, ldmatrix<OPERAND_A>(a.part<WARP_M, 16>(row, k)),
                    ldmatrix<OPERAND_B>(b.part<WARP_N, 16>(column, k)));
        }
        add_bias(sums, p, tile, tile.left + column);
        write_sums(sums, p, tile, tile.top + row, tile.left + column);
    });
    check_ends(p.fault, p.ends, p.groups, p.rows);
}
