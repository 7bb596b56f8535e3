// Rows go straight from memory to the registers of norm_row.h, and back. Limited by memory bandwidth.
//
// Host defines: BACKWARD, BLOCKS, CLUSTER, DEPTH, EARLY_AFFINE, GROUP, HAS_ADDEND, T, THREADS, VECS.

#include "norm_row.h"

DEVICE bool is_row(const Params& p, i64 row) { return BACKWARD ? row >= 0 : row < p.rows; }

#if !BACKWARD

KERNEL(norm_rows, THREADS, BLOCKS) {
    await_earlier_kernels();
    RowReducer reducer;
    i64 row = row_of_cluster() * GROUPS + threadIdx.x / GROUP;
    Row x;
    Affine affine[VECS];
    load_row(p, x, p.x, row, row < p.rows);
    if (EARLY_AFFINE) load_affine(p, affine);
    if (HAS_ADDEND) add_residual_row(p, row, x);
    forward_row(p, reducer, row, x, affine);
}

#else

// Brings a row into L2, which costs no registers.
DEVICE void prefetch_row(const Params& p, Rows<const T> from, i64 row) {
    constexpr int LINE = 128 / sizeof(T);
    int column = first_column(p) + threadIdx.x % GROUP * LINE;
    if (row >= 0 && column < end_column(p)) prefetch(from[row] + column);
}

DEVICE void prefetch_inputs(const Params& p, i64 row) { prefetch_row(p, p.x, row), prefetch_row(p, p.dy, row); }

// A fixed number of blocks walk all the rows, so that the column sums stay in registers, and keep DEPTH rows
// of loads in flight. They start from the last row, the likeliest to be left in L2 by the kernel before.
KERNEL(norm_rows, THREADS, BLOCKS) {
    const i64 step = (i64)(gridDim.x / CLUSTER) * GROUPS;
    const int group = threadIdx.x / GROUP;
    i64 top = p.rows - 1 - row_of_cluster() * GROUPS;
    UNROLL for (int stage = 0; stage < DEPTH; stage++) prefetch_inputs(p, top - group - stage * step);
    await_earlier_kernels();
    RowReducer reducer;
    Row x[DEPTH], dy[DEPTH];
    auto load = [&](int stage, i64 row) {
        load_row(p, x[stage], p.x, row, row >= 0);
        load_row(p, dy[stage], p.dy, row, row >= 0);
    };
    UNROLL for (int stage = 0; stage < DEPTH; stage++) load(stage, top - group - stage * step);
    Affine affine[VECS];
    load_affine(p, affine);

    ColumnSums columns[VECS] = {};
    while (top >= 0) {
        UNROLL for (int stage = 0; stage < DEPTH; stage++, top -= step) {
            if (top < 0) break;
            i64 row = top - group, ahead = row - (DEPTH + 1) * step;
            Row addend;
            load_row(p, addend, p.addend, row, HAS_ADDEND && row >= 0);
            if (HAS_ADDEND) prefetch_row(p, p.addend, row - step);
            else prefetch_inputs(p, ahead);
            backward_row(p, reducer, row, x[stage], dy[stage], addend, affine, columns);
            load(stage, row - DEPTH * step);
        }
    }
    store_partials(p, columns);
}

#endif
