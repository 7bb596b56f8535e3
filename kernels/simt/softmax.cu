// Softmax, or with LOG its logarithm, and with BACKWARD the gradient: one pass to reduce a row, one to write
// it. Limited by memory bandwidth.
//
// Host defines: BACKWARD, BLOCKS, CLUSTER, LOG, T, THREADS.

#include "row_share.h"

struct Params {
    Rows<const T> input, dy;  // `input` is x, or y in the backward pass
    Rows<T> out;
    i64 rows, width;
};

KERNEL(softmax, THREADS, BLOCKS) {
    await_earlier_kernels();
    begin_cluster();
    const i64 row = row_of_cluster();
#if !BACKWARD
    RowShare<1> share({p.input[row]}, p.width);
    share.load();
    share.wait();
    auto exponentials = ExpSum<0>::empty();
    share.each([&](int, auto x, auto) {
        f32 z[length_of<decltype(x)>];
        widen(z, x);
        exponentials.add(z);
    });
    exponentials.reduce();
    const f32 max = exponentials.max, total = exponentials.sums[0], factor = LOG ? logf(total) : 1 / total;
    auto result = [&](f32 x, f32) { return LOG ? (x - max) - factor : fast_exp(x - max) * factor; };
#else
    RowShare<2> share({p.input[row], p.dy[row]}, p.width);
    share.load();
    share.wait();
    f32 own = 0, total = 0;
    share.each([&](int, auto y, auto dy) {
        f32 sum = 0;
        UNROLL for (int i = 0; i < length_of<decltype(y)>; i++) sum += LOG ? dy[i] : dy[i] * y[i];
        own += sum;
    });
    own = Reducer<THREADS>().sum(own);
    const f32* blocks = exchange(own);
    UNROLL for (int rank = 0; rank < CLUSTER; rank++) total += blocks[rank];
    auto result = [&](f32 y, f32 dy) { return LOG ? dy - fast_exp(y) * total : y * (dy - total); };
#endif
    share.each([&](int column, auto in, auto dy) {
        constexpr int N = length_of<decltype(in)>;
        f32 out[N];
        UNROLL for (int i = 0; i < N; i++) out[i] = result(in[i], dy[i]);
        store_anywhere(p.out[row] + column, Vec<T, N>::round(out));
    });
}
