// The plain matrix product: a block owns a 64×64 tile of the result and each thread 4×4 of it, with 16 steps of K at a
// time staged in shared memory. Limited by f32 arithmetic; it uses no matrix units.

#pragma once

#include "prelude.h"

constexpr int TILE = 64, STEP = 16, THREADS = 256;
typedef f32 Stage[STEP][TILE + 4];

// Neighbouring threads read along whichever dimension is dense.
template <class Element> DEVICE void stage(Stage& to, Element element, bool k_is_dense, i64 first_k, i64 k) {
    UNROLL for (int pass = 0; pass < TILE * STEP / THREADS; pass++) {
        int i = pass * THREADS + threadIdx.x;
        int line = k_is_dense ? i / STEP : i % TILE, step = k_is_dense ? i % STEP : i / TILE;
        to[step][line] = first_k + step < k ? element(line, first_k + step) : 0;
    }
}

// a_at(row, step) and b_at(column, step) give the operands, and finish(row, column, sum) takes each of the thread's sums.
// Rows and columns count from the tile's corner.
template <class Left, class Right, class Finish>
DEVICE void multiply_tile(i64 k, Left a_at, bool a_k_is_dense, Right b_at, bool b_k_is_dense, Finish finish) {
    __shared__ __attribute__((aligned(16))) Stage a, b;
    const int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
    f32 sums[4][4] = {};
    for (i64 first_k = 0; first_k < k; first_k += STEP) {
        stage(a, a_at, a_k_is_dense, first_k, k);
        stage(b, b_at, b_k_is_dense, first_k, k);
        __syncthreads();
        f32 part[4][4] = {};
        UNROLL for (int step = 0; step < STEP; step++)
            UNROLL for (int i = 0; i < 4; i++)
                UNROLL for (int j = 0; j < 4; j++) part[i][j] += a[step][row + i] * b[step][column + j];
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int j = 0; j < 4; j++) sums[i][j] += part[i][j];
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int j = 0; j < 4; j++) finish(row + i, column + j, sums[i][j]);
}
