// Softmax of wide rows, or with LOG its logarithm. One pass finds a row's maximum and sum together, where the formula
// takes two, and one writes it. Limited by memory bandwidth.
//
// Host defines: BLOCKS, LOG, T, THREADS.

#include "row_share.h"

struct Params {
    Rows<const T> x;
    Rows<T> y;
    i64 width;
};

KERNEL(softmax, THREADS, BLOCKS) {
    await_earlier_kernels();
    begin_cluster();
    const i64 row = row_of_cluster();
    RowShare share(p.x[row], p.width);
    share.load();
    share.wait();
    auto exponentials = ExpSum<0>::empty();
    share.each([&](int, auto x) {
        f32 z[length_of<decltype(x)>];
        widen(z, x);
        exponentials.add(z);
    });
    exponentials.reduce();
    const f32 max = exponentials.max, total = exponentials.sums[0], factor = LOG ? logf(total) : 1 / total;
    share.each([&](int column, auto x) {
        constexpr int N = length_of<decltype(x)>;
        f32 y[N];
        UNROLL for (int i = 0; i < N; i++) y[i] = LOG ? (x[i] - max) - factor : fast_exp(x[i] - max) * factor;
        store_anywhere(p.y[row] + column, Vec<T, N>::round(y));
    });
}
