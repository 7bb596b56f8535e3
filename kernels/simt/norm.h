// The arithmetic of RMSNorm and, with CENTERED, LayerNorm, on one vector of VEC elements.
// With HAS_ADDEND a residual joins x first, or in the backward pass its gradient joins dx last.
// T is the data's type; WEIGHT_T, BIAS_T, DWEIGHT_T and DBIAS_T are T or f32.
//
// Host defines: BIAS_T, CENTERED, DBIAS_T, DWEIGHT_T, HAS_ADDEND, HAS_BIAS, HAS_DBIAS, HAS_DWEIGHT, HAS_OFFSET,
// Host defines: HAS_SIDE, HAS_WEIGHT, ROUNDS_EARLY, T, VEC, WEIGHT_T.

#pragma once

#include "cluster.h"

struct Params {
    Rows<const T> x, dy, addend;
    Rows<T> out;   // y or dx
    Rows<T> side;  // the sum with the residual, or the gradient of the branch
    const WEIGHT_T* weight;
    const BIAS_T* bias;
    DWEIGHT_T* dweight;
    DBIAS_T* dbias;
    f32* partials;  // [cluster][dweight, dbias][width]
    i64 rows, width, clusters;
    f32 eps, offset, branch_scale, count;  // `count` is the width
    i64 share;                             // the columns of each block but the last of a cluster
};

typedef Vec<T, VEC> Data;
constexpr int COLUMN_SUMS = HAS_DWEIGHT + HAS_DBIAS;

struct Affine {
    Vec<WEIGHT_T, VEC> weight;
    Vec<BIAS_T, VEC> bias;

    static DEVICE Affine load(const Params& p, i64 column, bool present = true) {
        return {Vec<WEIGHT_T, VEC>::load_if(HAS_WEIGHT && present, p.weight + column),
                Vec<BIAS_T, VEC>::load_if(HAS_BIAS && present, p.bias + column)};
    }

    DEVICE f32 gain(const Params& p, int i) const {
        return !HAS_WEIGHT ? 1 : HAS_OFFSET ? weight[i] + p.offset : weight[i];
    }
};

// The sums over a row of c², a·c and a, for c = x − mean and a = dy · gain.
enum { SQUARES, A_TIMES_C, A_ALONE };
constexpr int BACKWARD_SUMS = CENTERED ? 3 : 2;

// Adding to −0 changes no value, so the compiler drops it. That halves the additions for single elements.
constexpr f32 EMPTY_SUM = VEC == 1 ? -0.0f : 0.0f;

DEVICE f32 centered(f32 x, f32 mean) { return CENTERED ? x - mean : x; }

DEVICE Data add_residual(const Params& p, const Data& x, const Data& residual) {
    f32 sum[VEC];
    UNROLL for (int i = 0; i < VEC; i++) sum[i] = fmaf(p.branch_scale, x[i], residual[i]);
    return Data::round(sum);
}

DEVICE f32 sum_of(const Data& x) {
    f32 sum = EMPTY_SUM;
    UNROLL for (int i = 0; i < VEC; i++) sum += x[i];
    return sum;
}

DEVICE f32 sum_of_squares(const Data& x, f32 mean) {
    f32 sum = EMPTY_SUM;
    UNROLL for (int i = 0; i < VEC; i++) sum += centered(x[i], mean) * centered(x[i], mean);
    return sum;
}

DEVICE void add_backward_sums(const Params& p, f32 (&sums)[BACKWARD_SUMS], const Data& x, const Data& dy,
                              const Affine& affine, f32 mean) {
    f32 own[3] = {EMPTY_SUM, EMPTY_SUM, EMPTY_SUM};
    UNROLL for (int i = 0; i < VEC; i++) {
        f32 c = centered(x[i], mean), a = dy[i] * affine.gain(p, i);
        own[SQUARES] += c * c;
        own[A_TIMES_C] += a * c;
        own[A_ALONE] += a;
    }
    UNROLL for (int s = 0; s < BACKWARD_SUMS; s++) sums[s] += own[s];
}

struct Stats {
    f32 mean, rho;

    static DEVICE Stats of(const Params& p, f32 mean, f32 squares) {
        return {mean, rsqrtf(squares * (1 / p.count) + p.eps)};
    }

    DEVICE void normalize(const Data& x, f32 (&unit)[VEC]) const {
        UNROLL for (int i = 0; i < VEC; i++) unit[i] = centered(x[i], mean) * rho;
    }
};

DEVICE void write_output(const Params& p, T* to, const Data& x, const Affine& affine, Stats stats) {
    f32 y[VEC];
    stats.normalize(x, y);
    if (ROUNDS_EARLY) round_to<T>(y);
    UNROLL for (int i = 0; i < VEC; i++)
        y[i] = HAS_BIAS ? y[i] * affine.gain(p, i) + affine.bias[i] : y[i] * affine.gain(p, i);
    write(to, y);
}

// What one thread adds up over its rows for one vector of columns: dweight first if wanted, then dbias.
typedef f32 ColumnSums[COLUMN_SUMS ? COLUMN_SUMS : 1][VEC];

DEVICE void write_gradient(const Params& p, i64 row, i64 column, const Data& x, const Data& dy,
                           const Data& addend, const Affine& affine, Stats stats,
                           const f32 (&sums)[BACKWARD_SUMS], ColumnSums& columns) {
    f32 along = sums[A_TIMES_C] * stats.rho * (1 / p.count);
    f32 level = sums[BACKWARD_SUMS - 1] * (1 / p.count);
    f32 unit[VEC], dx[VEC];
    stats.normalize(x, unit);
    UNROLL for (int i = 0; i < VEC; i++) {
        dx[i] = stats.rho * (centered(dy[i] * affine.gain(p, i), level) - unit[i] * along);
        if (HAS_ADDEND) dx[i] += addend[i];
    }
    write(p.out[row] + column, dx);
    if (HAS_SIDE) {
        UNROLL for (int i = 0; i < VEC; i++) dx[i] *= p.branch_scale;
        write(p.side[row] + column, dx);
    }
    if (ROUNDS_EARLY) round_to<T>(unit);
    UNROLL for (int i = 0; i < VEC; i++) {
        if constexpr (HAS_DWEIGHT) columns[0][i] += dy[i] * unit[i];
        if constexpr (HAS_DBIAS) columns[HAS_DWEIGHT][i] += dy[i];
    }
}

DEVICE f32* own_partials(const Params& p, int sum) {
    return p.partials + (row_of_cluster() * COLUMN_SUMS + sum) * p.width;
}

#if HAS_DWEIGHT || HAS_DBIAS
// Adds up the clusters' partial sums. A block has a thread for each of its columns, or if the terms are many,
// 16 threads for each of 32.
KERNEL(sum_columns, 512, 1) {
    // A thread's loads in flight: enough for two blocks on each of 144 multiprocessors.
    constexpr int BATCH = 18;
    await_earlier_kernels();
    const bool is_shared = blockDim.x == 512;
    const int across = is_shared ? 32 : blockDim.x, step = is_shared ? 16 : 1;
    const int lane = is_shared ? threadIdx.x % 32 : threadIdx.x, share = is_shared ? threadIdx.x / 32 : 0;
    const i64 column = (i64)blockIdx.x * across + lane, columns = COLUMN_SUMS * p.width;
    const int clusters = column < columns ? p.clusters : 0;
    f32 sum = 0;
    for (int first = share; first < clusters; first += BATCH * step) {
        const f32* from = p.partials + first * columns + column;
        f32 terms[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++, from += step * columns)
            terms[i] = first + i * step < clusters ? *from : 0;
        UNROLL for (f32 term : terms) sum += term;
    }
    if (is_shared) {
        __shared__ f32 shares[16][32];
        shares[share][lane] = sum;
        __syncthreads();
        if (share > 0) return;
        UNROLL for (int other = 1; other < 16; other++) sum += shares[other][lane];
    }
    if (column >= columns) return;
    if (HAS_DWEIGHT && column < p.width) write(p.dweight + column, sum);
    else write(p.dbias + column - HAS_DWEIGHT * p.width, sum);
}
#endif
