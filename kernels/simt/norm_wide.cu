// The plain kernel, for any width: a block takes a row at a time and reads it once for each reduction and
// once more for the result, mostly from cache. The column sums live in the block's own part of scratch.
// Guaranteed by choose: everything is aligned to a vector, VEC divides the width, no more blocks than rows.
//
// Host defines: BACKWARD, CENTERED, HAS_ADDEND, T, THREADS, VEC.

#include "norm.h"

#define EACH_VECTOR(column) \
    UNROLL_BY(4) for (i64 column = threadIdx.x * VEC; column < p.width; column += THREADS * VEC)

KERNEL(norm_rows, THREADS, 1) {
    await_earlier_kernels();
    Reducer<THREADS> reducer;
    for (i64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const T* input = p.x[row];
        auto addend = [&](i64 column) { return Data::load_if(HAS_ADDEND, p.addend[row] + column); };
        if (HAS_ADDEND && !BACKWARD) {
            EACH_VECTOR(column)
                add_residual(p, Data::load(input + column), addend(column)).store(p.side[row] + column);
            input = p.side[row];
        }
        auto x = [&](i64 column) { return Data::load(input + column); };
        f32 mean = 0;
        if (CENTERED) {
            EACH_VECTOR(column) mean += sum_of(x(column));
            mean = reducer.sum(mean) / p.count;
        }
#if !BACKWARD
        f32 squares = 0;
        EACH_VECTOR(column) squares += sum_of_squares(x(column), mean);
        Stats stats = Stats::of(p, mean, reducer.sum(squares));
        EACH_VECTOR(column) write_output(p, p.out[row] + column, x(column), Affine::load(p, column), stats);
#else
        auto dy = [&](i64 column) { return Data::load(p.dy[row] + column); };
        f32 sums[BACKWARD_SUMS] = {};
        EACH_VECTOR(column) add_backward_sums(p, sums, x(column), dy(column), Affine::load(p, column), mean);
        reducer.sum(sums);
        Stats stats = Stats::of(p, mean, sums[SQUARES]);
        EACH_VECTOR(column) {
            ColumnSums columns;
            UNROLL for (int sum = 0; sum < COLUMN_SUMS; sum++)
                widen(columns[sum], Vec<f32, VEC>::load_if(row != blockIdx.x, own_partials(p, sum) + column));
            write_gradient(p, row, column, x(column), dy(column), addend(column), Affine::load(p, column),
                           stats, sums, columns);
            UNROLL for (int sum = 0; sum < COLUMN_SUMS; sum++)
                write(own_partials(p, sum) + column, columns[sum]);
        }
#endif
    }
}
