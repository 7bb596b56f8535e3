// Softmax and its gradient, as in softmax.cu, for rows too narrow to keep a block busy. GROUP lanes of a wave
// hold a row in registers, each with VECS vectors of it, and take PASSES rows to keep enough bytes in flight.
// Guaranteed by choose: every row starts aligned to a vector, and VEC divides the width.

struct Params {
    Rows<const T> in, dy;  // `in` is x, or y in the backward pass
    Rows<T> out;
    i64 rows, width;
};

constexpr int GROUPS = THREADS / GROUP;
typedef Vec<T, VEC> Row[VECS];

DEVICE i64 row_of(int pass) { return ((i64)blockIdx.x * PASSES + pass) * GROUPS + threadIdx.x / GROUP; }
DEVICE int column_of(int vector) { return (vector * GROUP + threadIdx.x % GROUP) * VEC; }
DEVICE bool in_row(const Params& p, int vector) { return vector < VECS - 1 || column_of(vector) < (int)p.width; }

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
    const f32 factor = LOG ? logf(total) : fast_divide(1, total);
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
    // Lanes past the last row work on that row again, and store nothing.
    UNROLL for (int pass = 0; pass < PASSES; pass++)
        UNROLL for (int v = 0; v < VECS; v++) {
            const i64 row = least(row_of(pass), p.rows - 1);
            in[pass][v] = Vec<T, VEC>::load_if(in_row(p, v), p.in[row] + column_of(v));
            dy[pass][v] = Vec<T, VEC>::load_if(BACKWARD && in_row(p, v), p.dy[row] + column_of(v));
        }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        f32 x[VECS][VEC];
        UNROLL for (int v = 0; v < VECS; v++) widen(x[v], in[pass][v]);
        transform(p, x, dy[pass]);
        UNROLL for (int v = 0; v < VECS; v++)
            if (row_of(pass) < p.rows && in_row(p, v)) write(p.out[row_of(pass)] + column_of(v), x[v]);
    }
}
