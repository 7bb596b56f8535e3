// The plain matrix product, for any strides.
//
// Host defines: C_T.

#include "gemm.h"
#include "tile_product.h"

KERNEL(gemm, THREADS, 2) {
    await_earlier_kernels();
    const i64 across = (p.n + TILE - 1) / TILE, top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    const f32 alpha = alpha_of(p);
    multiply_tile(
        p.k, [&](int i, i64 k) { return top + i < p.m ? read(p.a.at(top + i, k)) : 0; }, p.a.column_stride == 1,
        [&](int j, i64 k) { return left + j < p.n ? read(p.b_transposed.at(left + j, k)) : 0; },
        p.b_transposed.column_stride == 1, [&](int i, int j, f32 sum) {
            if (top + i >= p.m || left + j >= p.n) return;
            C_T* c = p.c.at(top + i, left + j);
            write(c, p.beta == 0 ? alpha * sum : alpha * sum + p.beta * read(c));
        });
}
