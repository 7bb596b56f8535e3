// Softmax and its gradient, as in softmax.cu, for rows too narrow to keep a block busy. GROUP lanes of a wave
// hold a row in registers, each with VECS vectors of it, and take PASSES rows to keep enough bytes in flight.
// Guaranteed by choose: every row starts aligned to a vector, and VEC divides the width.
//
// Host defines: BACKWARD, GROUP, LOG, PASSES, T, THREADS, VEC, VECS.

#include "prelude.h"

struct Params {
    Rows<const T> input, dy;  // `input` is x, or y in the backward pass
    Rows<T> out;
    i64 rows, width;
};

constexpr int GROUPS = THREADS / GROUP;
typedef Vec<T, VEC> Row[VECS];

DEVICE u32 row_of(int pass) { return pass * GROUPS + threadIdx.x / GROUP; }
DEVICE int column_of(int vector) { return (vector * GROUP + threadIdx.x % GROUP) * VEC; }
DEVICE bool in_row(const Params& p, int vector) {
    return GROUP == 1 || vector < VECS - 1 || column_of(vector) < (int)p.width;
}

// Replaces a row with its result. What lies past its end has been loaded as zeros.
DEVICE void transform(const Params& p, f32 (&x)[VECS][VEC], [[maybe_unused]] const Row& dy) {
    Reducer<GROUP, THREADS> reducer;
    f32 total = 0;
#if !BACKWARD
    // Starts finite, so that a masked x gives exp(−∞) rather than exp(NaN).
    f32 max = -F32_MAX;
    UNROLL for (int v = 0; v < VECS; v++)
        UNROLL for (f32& value : x[v]) max = fmaxf(max, value = in_row(p, v) ? value : -INFINITE);
    max = reducer.max(max);
    UNROLL for (int v = 0; v < VECS; v++)
        UNROLL for (f32& value : x[v]) {
            const f32 exponential = fast_exp(value - max);
            total += exponential;
            value = LOG ? value - max : exponential;
        }
    total = reducer.sum(total);
    const f32 factor = LOG ? logf(total) : fast_reciprocal(total);
    UNROLL for (int v = 0; v < VECS; v++)
        UNROLL for (f32& value : x[v]) value = LOG ? value - factor : value * factor;
#else
    UNROLL for (int v = 0; v < VECS; v++)
        UNROLL for (int i = 0; i < VEC; i++) total += LOG ? dy[v][i] : dy[v][i] * x[v][i];
    total = reducer.sum(total);
    UNROLL for (int v = 0; v < VECS; v++)
        UNROLL for (int i = 0; i < VEC; i++)
            x[v][i] = LOG ? dy[v][i] - fast_exp(x[v][i]) * total : x[v][i] * (dy[v][i] - total);
#endif
}

KERNEL(softmax, THREADS, 1) {
    await_earlier_kernels();
    Row in[PASSES], dy[PASSES];
    // Rows count from the block's first, in 32 bits. Lanes past the last work on it again, and store nothing.
    const i64 top = (i64)blockIdx.x * PASSES * GROUPS;
    const u32 rows = least<i64>(p.rows - top, PASSES * GROUPS);
    auto at = [&](auto matrix, u32 row, int v) {
        return settled(matrix[top] + column_of(0)) + row * matrix.stride + v * GROUP * VEC;
    };
    UNROLL for (int pass = 0; pass < PASSES; pass++)
        UNROLL for (int v = 0; v < VECS; v++) {
            const u32 row = least(row_of(pass), rows - 1);
            in[pass][v] = Vec<T, VEC>::load_if(in_row(p, v), at(p.input, row, v));
            dy[pass][v] = Vec<T, VEC>::load_if(BACKWARD && in_row(p, v), at(p.dy, row, v));
        }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        f32 x[VECS][VEC];
        UNROLL for (int v = 0; v < VECS; v++) widen(x[v], in[pass][v]);
        transform(p, x, dy[pass]);
        UNROLL for (int v = 0; v < VECS; v++)
            if (row_of(pass) < rows && in_row(p, v)) write(at(p.out, row_of(pass), v), x[v]);
    }
}
