// The plain grouped products, for any strides. A block walks the groups to find its tile, and may find none.
//
// Host defines: OUTER, T.

#include "grouped.h"
#include "tile_product.h"

DEVICE f32 element(const Stack<const T>& matrix, int group, u32 row, u32 column) {
    if (matrix.rows) row = matrix.rows[row];
    return row < matrix.height ? read(matrix.row(group, row) + column * matrix.column_stride) : 0;
}

KERNEL(grouped, THREADS, BLOCKS_IF_CHEAP(2)) {
    await_earlier_kernels();
    check_ends(p.fault, p.ends, p.groups, p.rows);
    const int across = (p.n + TILE - 1) / TILE, left = blockIdx.x % across * TILE;
    int down = blockIdx.x / across;
    Group own = {};
    for_each_group(p, [&](Group group) {
        const int tiles = (group.bottom - group.top + TILE - 1) / TILE;
        if (down < tiles) own = group, own.top += down * TILE;
        return (down -= tiles) < 0;
    });
    if (down >= 0) return;
    auto a_at = [&](int i, int k) {
        if (own.top + i >= own.bottom) return 0.0f;
        return OUTER ? element(p.a, 0, own.first_k + k, own.top + i) : element(p.a, 0, own.top + i, k);
    };
    auto b_at = [&](int j, int k) { return left + j < p.n ? element(p.b, own.index, own.first_k + k, left + j) : 0; };
    multiply_tile(own.end_k - own.first_k, a_at, !OUTER, b_at, p.b.row_stride == 1, [&](int i, int j, f32 sum) {
        if (own.top + i >= own.bottom || left + j >= p.n) return;
        if (p.bias.data && own.index < p.groups) sum += element(p.bias, 0, own.index, left + j);
        write(p.c.row(own.index, own.top + i) + (left + j) * p.c.column_stride, sum);
    });
}
