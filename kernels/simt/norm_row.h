// A row held in registers between the reductions and the scaling, so that memory is read once. GROUP threads
// own a row, each with VECS vectors of it. A block of THREADS has several groups when rows are narrow. When
// they are wide, the CLUSTER blocks of a cluster each own `p.share` columns.
// Guaranteed by choose: everything is aligned to a vector, VEC divides the width, and only a thread's last
// vector can lie past its block's columns, or in a cluster its last two.
//
// Host defines: BACKWARD, CENTERED, CLUSTER, EARLY_AFFINE, GROUP, T, THREADS, VEC, VECS, WAVE.

#pragma once

#include "norm.h"
#include "relay.h"

constexpr int GROUPS = THREADS / GROUP;
typedef Data Row[VECS];

// Each kernel defines it. A group that has no row still takes part in the reductions.
DEVICE bool is_row(const Params& p, i64 row);

DEVICE int first_column(const Params& p) { return rank_in_cluster() * (int)p.share; }
DEVICE int end_column(const Params& p) {
    return CLUSTER > 1 ? least<int>(p.width, first_column(p) + (int)p.share) : (int)p.width;
}
DEVICE int column_of(const Params& p, int vector) {
    return first_column(p) + (vector * GROUP + threadIdx.x % GROUP) * VEC;
}
DEVICE bool in_row(const Params& p, int vector) {
    return vector < VECS - (CLUSTER > 1 ? 2 : 1) || column_of(p, vector) < end_column(p);
}

DEVICE void load_row(const Params& p, Row& to, Rows<const T> from, i64 row, bool present) {
    UNROLL for (int v = 0; v < VECS; v++)
        to[v] = Data::load_if(present && in_row(p, v), from[row] + column_of(p, v));
}

DEVICE void load_affine(const Params& p, Affine (&to)[VECS]) {
    UNROLL for (int v = 0; v < VECS; v++) to[v] = Affine::load(p, column_of(p, v), in_row(p, v));
}

// A kernel makes one before it loads anything. Every thread of the cluster takes part in each call.
class RowReducer {
    static constexpr int SUMS = BACKWARD ? BACKWARD_SUMS : 1;
    struct Share {
        f32 count, mean, sums[SUMS];
    };
    Reducer<GROUP, THREADS> reducer;
    Relay<Share> relay;

    static DEVICE f32 own_count(const Params& p) {
        return CLUSTER > 1 ? (f32)(end_column(p) - first_column(p)) : p.count;
    }

  public:
    // The mean of this block's columns.
    DEVICE f32 own_mean(const Params& p, const Row& x) {
        if (!CENTERED) return 0;
        f32 sum = 0;
        UNROLL for (int v = 0; v < VECS; v++) sum += sum_of(x[v]);
        // A division would hold up the row. The correction keeps the mean of equal values exact.
        const f32 count = own_count(p), share = 1 / count, total = reducer.sum(sum), estimate = total * share;
        return fmaf(fmaf(-estimate, count, total), share, estimate);
    }

    // Turns a thread's sums about own_mean() into the row's sums about the row's mean. Moving each block's
    // sums to that mean afterwards saves the cluster a second exchange.
    template <int N> DEVICE Stats finish(const Params& p, f32 mean, f32 (&sums)[N]) {
        reducer.sum(sums);
        if constexpr (CLUSTER > 1) {
            Share own = {own_count(p), mean, {}};
            UNROLL for (int s = 0; s < N; s++) own.sums[s] = sums[s], sums[s] = 0;
            const Share* shares = relay.exchange(own);
            if (CENTERED) {
                f32 excess = 0;
                UNROLL for (int rank = 1; rank < CLUSTER; rank++)
                    excess += shares[rank].count * (shares[rank].mean - shares[0].mean);
                mean = shares[0].mean + excess / p.count;
            }
            UNROLL for (int rank = 0; rank < CLUSTER; rank++) {
                Share share = shares[rank];
                if constexpr (CENTERED) {
                    f32 shift = share.mean - mean;
                    share.sums[SQUARES] += share.count * shift * shift;
                    if constexpr (N > A_ALONE) share.sums[A_TIMES_C] += shift * share.sums[A_ALONE];
                }
                UNROLL for (int s = 0; s < N; s++) sums[s] += share.sums[s];
            }
        }
        return Stats::of(p, mean, sums[SQUARES]);
    }
};

#if !BACKWARD

// Adds the residual to `x`, and stores the sum.
DEVICE void add_residual_row(const Params& p, i64 row, Row& x) {
    Row residual;
    load_row(p, residual, p.addend, row, is_row(p, row));
    UNROLL for (int v = 0; v < VECS; v++) {
        x[v] = add_residual(p, x[v], residual[v]);
        if (is_row(p, row) && in_row(p, v)) x[v].store(p.side[row] + column_of(p, v));
    }
}

// The caller has loaded `affine` only with EARLY_AFFINE.
DEVICE void forward_row(const Params& p, RowReducer& reducer, i64 row, const Row& x, Affine (&affine)[VECS]) {
    f32 mean = reducer.own_mean(p, x), squares[1] = {};
    UNROLL for (int v = 0; v < VECS; v++)
        if (in_row(p, v)) squares[0] += sum_of_squares(x[v], mean);
    Stats stats = reducer.finish(p, mean, squares);
    if (!EARLY_AFFINE) load_affine(p, affine);
    UNROLL for (int v = 0; v < VECS; v++)
        if (is_row(p, row) && in_row(p, v)) write_output(p, p.out[row] + column_of(p, v), x[v], affine[v], stats);
}

#else

DEVICE void backward_row(const Params& p, RowReducer& reducer, i64 row, const Row& x, const Row& dy,
                         const Row& addend, const Affine (&affine)[VECS], ColumnSums (&columns)[VECS]) {
    f32 mean = reducer.own_mean(p, x), sums[BACKWARD_SUMS] = {};
    UNROLL for (int v = 0; v < VECS; v++)
        if (in_row(p, v)) add_backward_sums(p, sums, x[v], dy[v], affine[v], mean);
    Stats stats = reducer.finish(p, mean, sums);
    UNROLL for (int v = 0; v < VECS; v++)
        if (is_row(p, row) && in_row(p, v))
            write_gradient(p, row, column_of(p, v), x[v], dy[v], addend[v], affine[v], stats, sums,
                           columns[v]);
}

// Adds up the column sums of the block's groups, in order, and stores them as the block's partial sums.
DEVICE void store_partials(const Params& p, ColumnSums (&columns)[VECS]) {
    // The hundreds of groups of very narrow rows are first added up within each wave.
    constexpr int TEAM = GROUP < 8 ? WAVE : GROUP, TEAMS = THREADS / TEAM;
    UNROLL for (int sum = 0; sum < COLUMN_SUMS; sum++)
        UNROLL for (int v = 0; v < VECS; v++) {
            if constexpr (GROUPS == 1) {
                if (in_row(p, v)) write(own_partials(p, sum) + column_of(p, v), columns[v][sum]);
            } else {
                __shared__ __attribute__((aligned(16))) f32 shares[TEAMS][GROUP * VEC];
                UNROLL for (int step = GROUP; step < TEAM; step *= 2)
                    UNROLL for (f32& value : columns[v][sum]) value += shuffle_xor(value, step);
                __syncthreads();
                if (threadIdx.x % TEAM < GROUP)
                    write(&shares[threadIdx.x / TEAM][threadIdx.x % GROUP * VEC], columns[v][sum]);
                __syncthreads();
                for (int i = threadIdx.x; i < GROUP * VEC && v * GROUP * VEC + i < p.width; i += THREADS) {
                    f32 total = 0;
                    UNROLL_BY(8) for (int team = 0; team < TEAMS; team++) total += shares[team][i];
                    own_partials(p, sum)[v * GROUP * VEC + i] = total;
                }
            }
        }
}

#endif
