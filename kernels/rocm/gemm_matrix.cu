// The dense product on matrix cores: a block owns a tile of C. Where the grid has several blocks for each
// tile, they split K, and split s writes the M rows from s·M on. Limited by the matrix cores, or at few rows
// by memory bandwidth. Guaranteed by choose: the rows of C are dense; A and B are dense along K if ALONG_K
// says so, else across it.
//
// Host defines: A_ALONG_K, B_ALONG_K, C_T, T.

#include "../simt/gemm.h"
#include "tile_product.h"
#include "unaligned.h"

template <bool ALONG_K> DEVICE Panel<ALONG_K> panel_of(Matrix<const T> matrix, i64 top, i64 rows) {
    return Panel<ALONG_K>(matrix.data, ALONG_K ? matrix.row_stride : matrix.column_stride, top, rows);
}

KERNEL(gemm, THREADS, RESIDENT_BLOCKS) {
    const u32 tiles = TileProduct::tiles_along(p.m) * TileProduct::tiles_along(p.n);
    const u32 splits = gridDim.x / tiles, split = blockIdx.x / tiles;
    const i64 length = ((p.k + STEP - 1) / STEP + splits - 1) / splits * STEP;
    const i64 start = split * length, end = least(start + length, p.k);

    TileProduct tile(blockIdx.x % tiles, p.m, p.n);
    tile.add(panel_of<A_ALONG_K>(p.a, tile.top, p.m), panel_of<B_ALONG_K>(p.b_transposed, tile.left, p.n),
             start, end);

    const f32 alpha = alpha_of(p);
    UNROLL for (int i = 0; i < tile.DOWN; i++) {
        if (tile.row(i) >= p.m) continue;
        C_T* c = p.c.at(split * p.m + tile.row(i), 0);
        Vec<C_T, SUMS> held[tile.ACROSS] = {};
        if (p.beta != 0)
            UNROLL for (int j = 0; j < tile.ACROSS; j++)
                held[j] = load_up_to<SUMS>(c + tile.column(j), p.n - tile.column(j));
        UNROLL for (int j = 0; j < tile.ACROSS; j++) {
            f32 results[SUMS];
            UNROLL for (int e = 0; e < SUMS; e++)
                results[e] = alpha * tile.sums[i][j][e] + p.beta * held[j][e];
            write_up_to(c + tile.column(j), results, p.n - tile.column(j));
        }
    }
}
