// The plain matrix product, for any strides: a block owns a 64×64 tile of C and each thread 4×4 of it, with
// 16 steps of K at a time staged in shared memory. Limited by f32 arithmetic; it uses no matrix units.
//
// Host defines: C_T, T.

#include "gemm.h"

constexpr int TILE = 64, STEP = 16, THREADS = 256;
typedef f32 Stage[STEP][TILE + 4];

// Neighbouring threads read along whichever dimension is dense.
DEVICE void stage(Stage& to, Matrix<const T> from, i64 first_row, i64 rows, i64 first_k, i64 k) {
    UNROLL for (int pass = 0; pass < TILE * STEP / THREADS; pass++) {
        int i = pass * THREADS + threadIdx.x;
        int row = from.column_stride == 1 ? i / STEP : i % TILE,
            step = from.column_stride == 1 ? i % STEP : i / TILE;
        to[step][row] =
            first_row + row < rows && first_k + step < k ? read(from.at(first_row + row, first_k + step)) : 0;
    }
}

KERNEL(gemm, THREADS, 2) {
    await_earlier_kernels();
    __shared__ __attribute__((aligned(16))) Stage a, b;
    i64 across = (p.n + TILE - 1) / TILE, top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
    f32 sums[4][4] = {};
    for (i64 k = 0; k < p.k; k += STEP) {
        stage(a, p.a, top, p.m, k, p.k);
        stage(b, p.b_transposed, left, p.n, k, p.k);
        __syncthreads();
        f32 part[4][4] = {};
        UNROLL for (int step = 0; step < STEP; step++)
            UNROLL for (int i = 0; i < 4; i++)
                UNROLL for (int j = 0; j < 4; j++) part[i][j] += a[step][row + i] * b[step][column + j];
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int j = 0; j < 4; j++) sums[i][j] += part[i][j];
        __syncthreads();
    }
    const f32 alpha = alpha_of(p);
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int j = 0; j < 4; j++) {
            if (top + row + i >= p.m || left + column + j >= p.n) continue;
            C_T* c = p.c.at(top + row + i, left + column + j);
            write(c, p.beta == 0 ? alpha * sums[i][j] : alpha * sums[i][j] + p.beta * read(c));
        }
}
