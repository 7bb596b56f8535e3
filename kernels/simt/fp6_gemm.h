// What the FP6 products share. A block takes some tokens and some tiles of rows, and its threads split K.
//
// Host defines: BIAS_T, BLOCK_SCALES, COLUMN_ORDER, T, X_ALIGNED.

#pragma once

#include "fp6.h"

struct Params {
    Rows<const T> x;
    Rows<T> y;
    const u32* weight;
    const f32* scales;  // Null with BLOCK_SCALES.
    const BIAS_T* bias;
    i64 m, n, k;
};

// Eight activations of a token from column `k` on, with zeros outside x. With X_ALIGNED, 8 divides K as well.
DEVICE Vec<T, 8> load_activations(const Params& p, i64 token, i64 k) {
    if (X_ALIGNED) return Vec<T, 8>::load_if(token < p.m && k < p.k, p.x[token] + k);
    return Vec<T, 8>::gather(p.x[token] + k, token < p.m ? p.k - k : 0);
}

// Those that go with a lane's run, in the block of 32 from column `k` on.
DEVICE Vec<T, 8> load_run_activations(const Params& p, i64 token, i64 k, int lane) {
    if (!COLUMN_ORDER) return load_activations(p, token, k + quad_column(lane, 0));
    typedef Vec<T, 2> Pair;
    const T* first = p.x[token] + k + quad_column(lane, 0);
    const int count = token < p.m ? least<i64>(p.k - k, 32) - quad_column(lane, 0) : 0;
    Vec<T, 8> x;
    UNROLL for (int quad = 0; quad < 4; quad++) {
        const Pair pair = X_ALIGNED ? Pair::load_if(8 * quad < count, first + 8 * quad)
                                    : Pair::gather(first + 8 * quad, count - 8 * quad);
        UNROLL for (int i = 0; i < Pair::WORDS; i++) x.w[quad * Pair::WORDS + i] = pair.w[i];
    }
    return x;
}

DEVICE void write_result(const Params& p, i64 token, i64 row, f32 sum) {
    if (token < p.m && row < p.n)
        write(p.y[token] + row, sum * (BLOCK_SCALES ? 1 : p.scales[row]) + (p.bias ? read(p.bias + row) : 0));
}
