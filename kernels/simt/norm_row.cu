// GROUP threads own a row, each holding VECS vectors of it in registers between the reductions and the
// scaling, so memory is read once. A block of THREADS has several groups when rows are narrow.
// Limited by memory bandwidth.
// Guaranteed by choose: everything is aligned to a vector, VEC divides the width, width <= GROUP * VECS *
// VEC.

constexpr int GROUPS = THREADS / GROUP;
typedef Reducer<GROUP, THREADS> RowReducer;

DEVICE int column_of(int vector) { return (vector * GROUP + threadIdx.x % GROUP) * VEC; }
DEVICE bool in_row(const Params& p, int vector) {
    return vector < VECS - 1 || column_of(vector) < (int)p.width;
}

DEVICE void load_row(const Params& p, Data (&to)[VECS], Rows<const T> from, i64 row, bool present) {
    UNROLL for (int v = 0; v < VECS; v++)
        to[v] = Data::load_if(present && in_row(p, v), from[row] + column_of(v));
}

DEVICE void load_affine(const Params& p, Affine (&to)[VECS]) {
    UNROLL for (int v = 0; v < VECS; v++) to[v] = Affine::load(p, column_of(v), in_row(p, v));
}

DEVICE f32 mean_of(const Params& p, RowReducer& reducer, const Data (&x)[VECS]) {
    if (!CENTERED) return 0;
    f32 sum = 0;
    UNROLL for (int v = 0; v < VECS; v++) sum += sum_of(x[v]);
    return reducer.sum(sum) / p.count;
}

#if !BACKWARD

KERNEL(norm_rows, THREADS, BLOCKS) {
    await_earlier_kernels();
    i64 row = (i64)blockIdx.x * GROUPS + threadIdx.x / GROUP;
    Data x[VECS];
    Affine affine[VECS];
    load_row(p, x, p.x, row, row < p.rows);
    if (EARLY_AFFINE) load_affine(p, affine);
    if (HAS_ADDEND) {
        Data residual[VECS];
        load_row(p, residual, p.addend, row, row < p.rows);
        UNROLL for (int v = 0; v < VECS; v++) {
            x[v] = add_residual(p, x[v], residual[v]);
            if (row < p.rows && in_row(p, v)) x[v].store(p.side[row] + column_of(v));
        }
    }

    RowReducer reducer;
    f32 mean = mean_of(p, reducer, x), squares = 0;
    UNROLL for (int v = 0; v < VECS; v++)
        if (in_row(p, v)) squares += sum_of_squares(x[v], mean);
    Stats stats = Stats::of(p, mean, reducer.sum(squares));
    if (!EARLY_AFFINE) load_affine(p, affine);

    UNROLL for (int v = 0; v < VECS; v++)
        if (row < p.rows && in_row(p, v)) write_output(p, p.out[row] + column_of(v), x[v], affine[v], stats);
}

#else

// Adds up the column sums of the block's groups, in order, and stores them as the block's partial sums.
DEVICE void store_partials(const Params& p, const ColumnSums (&columns)[VECS]) {
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; sum++)
        UNROLL for (int v = 0; v < VECS; v++) {
            if constexpr (GROUPS == 1) {
                if (in_row(p, v)) write(own_partials(p, sum) + column_of(v), columns[v][sum]);
            } else {
                __shared__ __attribute__((aligned(16))) f32 shares[GROUPS][GROUP * VEC];
                __syncthreads();
                write(&shares[threadIdx.x / GROUP][threadIdx.x % GROUP * VEC], columns[v][sum]);
                __syncthreads();
                for (int i = threadIdx.x; i < GROUP * VEC && v * GROUP * VEC + i < p.width; i += THREADS) {
                    f32 total = 0;
                    UNROLL_BY(8) for (int group = 0; group < GROUPS; group++) total += shares[group][i];
                    own_partials(p, sum)[v * GROUP * VEC + i] = total;
                }
            }
        }
}

// Brings a row into L2, which costs no registers.
DEVICE void prefetch_row(const Params& p, Rows<const T> from, i64 row) {
    constexpr int LINE = 128 / sizeof(T);
    int column = threadIdx.x % GROUP * LINE;
    if (row >= 0 && column < (int)p.width) prefetch(from[row] + column);
}

// A fixed number of blocks walk all the rows, so that the column sums stay in registers, and keep DEPTH rows
// of loads in flight. They start from the last row, the likeliest to be left in L2 by the kernel before.
KERNEL(norm_rows, THREADS, BLOCKS) {
    await_earlier_kernels();
    const i64 step = (i64)gridDim.x * GROUPS;
    const int group = threadIdx.x / GROUP;
    i64 top = p.rows - 1 - (i64)blockIdx.x * GROUPS;
    Data x[DEPTH][VECS], dy[DEPTH][VECS];
    auto load = [&](int stage, i64 row) {
        load_row(p, x[stage], p.x, row, row >= 0);
        load_row(p, dy[stage], p.dy, row, row >= 0);
    };
    UNROLL for (int stage = 0; stage < DEPTH; stage++) load(stage, top - group - stage * step);
    Affine affine[VECS];
    load_affine(p, affine);

    RowReducer reducer;
    ColumnSums columns[VECS] = {};
    while (top >= 0) {
        UNROLL for (int stage = 0; stage < DEPTH; stage++, top -= step) {
            if (top < 0) break;
            i64 row = top - group, ahead = row - (DEPTH + 1) * step;
            Data addend[VECS];
            load_row(p, addend, p.addend, row, HAS_ADDEND && row >= 0);
            if (HAS_ADDEND) prefetch_row(p, p.addend, row - step);
            else prefetch_row(p, p.x, ahead), prefetch_row(p, p.dy, ahead);
            f32 mean = mean_of(p, reducer, x[stage]), sums[BACKWARD_SUMS] = {};
            UNROLL for (int v = 0; v < VECS; v++)
                if (in_row(p, v)) add_backward_sums(p, sums, x[stage][v], dy[stage][v], affine[v], mean);
            reducer.sum(sums);
            Stats stats = Stats::of(p, mean, sums[SQUARES]);
            UNROLL for (int v = 0; v < VECS; v++)
                if (row >= 0 && in_row(p, v))
                    write_gradient(p, row, column_of(v), x[stage][v], dy[stage][v], addend[v], affine[v],
                                   stats, sums, columns[v]);
            load(stage, row - DEPTH * step);
        }
    }
    store_partials(p, columns);
}

#endif
