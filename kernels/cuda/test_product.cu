// A test of every form of product: c = a · bᵀ, through tiles that cp.async fills a step ahead.
//
// Host defines: A_IN_REGISTERS, A_IS_TRANSPOSED, B_IS_TRANSPOSED, T, TILE_N, USES_WGMMA.

#include "mma.h"
#include "scheduler.h"
#include "wgmma.h"

struct Params {
    const T *a, *b;
    f32* c;
    u32 m, n, k;
};

constexpr int TILE_M = 64, TILE_K = 128;
// A warpgroup's warps lie one above the other. Those of mma.sync lie two by two.
constexpr int WARP_M = USES_WGMMA ? 16 : 32, WARP_N = USES_WGMMA ? TILE_N : TILE_N / 2;

// HEIGHT × TILE_K of a matrix, which with IS_TRANSPOSED is stored with K outermost.
template <int HEIGHT, bool IS_TRANSPOSED> struct Factor {
    SharedTile<T, IS_TRANSPOSED ? TILE_K : HEIGHT, IS_TRANSPOSED ? HEIGHT : TILE_K> tile;

    DEVICE void start_load(const T* data, u32 rows, u32 k, u32 first_row, u32 first_k) {
        cp_async<128>(tile, threadIdx.x, [&](u32 i, u32 j) {
            const u32 row = first_row + (IS_TRANSPOSED ? j : i), column = first_k + (IS_TRANSPOSED ? i : j);
            return row < rows && column < k ? data + (IS_TRANSPOSED ? column * rows + row : row * k + column) : nullptr;
        });
    }

    DEVICE auto view() const {
        if constexpr (IS_TRANSPOSED) return tile.view().transposed();
        else return tile.view();
    }
};

struct Stage {
    Factor<TILE_M, A_IS_TRANSPOSED> a;
    Factor<TILE_N, B_IS_TRANSPOSED> b;
};

DEVICE void multiply(Accumulator<WARP_M, WARP_N>& sums, const Stage& stage, int row, int column) {
#if A_IN_REGISTERS
    auto a = ldmatrix<OPERAND_A>(stage.a.view().part<WARP_M, TILE_K>(row, 0));
#endif
#if !USES_WGMMA
    mma(sums, a, ldmatrix<OPERAND_B>(stage.b.view().part<WARP_N, TILE_K>(column, 0)));
#else
#if A_IN_REGISTERS
    wgmma_fence(sums, a);
    wgmma(sums, a, stage.b.view());
#else
    wgmma_fence(sums);
    wgmma(sums, stage.a.view(), stage.b.view());
#endif
    wgmma_commit();
    wgmma_wait<0>(sums);
#endif
}

KERNEL(test_product, 128, 1) {
    auto& stages = shared_storage<Stage[2]>();
    const int row = warp_index() % (TILE_M / WARP_M) * WARP_M, column = warp_index() / (TILE_M / WARP_M) * WARP_N;
    await_earlier_kernels();
    TileScheduler<1>().for_each_tile((p.m + TILE_M - 1) / TILE_M, (p.n + TILE_N - 1) / TILE_N, [&](int i, int j) {
        auto start_load = [&](u32 step) {
            if (step * TILE_K < p.k) {
                stages[step % 2].a.start_load(p.a, p.m, p.k, i * TILE_M, step * TILE_K);
                stages[step % 2].b.start_load(p.b, p.n, p.k, j * TILE_N, step * TILE_K);
            }
            cp_async_commit();
        };
        Accumulator<WARP_M, WARP_N> sums = {};
        start_load(0);
        UNROLL_BY(1) for (u32 step = 0; step * TILE_K < p.k; step++) {
            start_load(step + 1);
            cp_async_wait<1>();
            if (USES_WGMMA) fence_async_proxy();
            __syncthreads();
            multiply(sums, stages[step % 2], row, column);
            __syncthreads();
        }
        sums.for_each([&](f32 sum, Position at) {
            const u32 m = i * TILE_M + row + at.row, n = j * TILE_N + column + at.column;
            if (m < p.m && n < p.n) p.c[m * p.n + n] = sum;
        });
    });
}
