// The plain matrix product: a block owns a tile of the result that is 64 wide, and each thread four columns of some
// rows, with 16 steps of K at a time staged in shared memory. Limited by f32 arithmetic; it uses no matrix units.

#pragma once

#include "prelude.h"

constexpr int TILE = 64, STEP = 16, THREADS = 256;

template <int HEIGHT> class TileSums {
    static constexpr int DOWN = HEIGHT / 16;
    f32 sums[DOWN][4] = {};

    // Neighbouring threads read along whichever dimension is dense.
    template <int LINES, class Element>
    static DEVICE void stage(f32 (*to)[TILE + 4], Element element, bool k_is_dense, i64 first_k, i64 k) {
        UNROLL for (int pass = 0; pass < LINES * STEP / THREADS; pass++) {
            int i = pass * THREADS + threadIdx.x;
            int line = k_is_dense ? i / STEP : i % LINES, step = k_is_dense ? i % STEP : i / LINES;
            to[step][line] = first_k + step < k ? element(line, first_k + step) : 0;
        }
    }

    // Every product of a kernel uses the same two.
    static DEVICE auto stage_of(int operand) {
        __shared__ __attribute__((aligned(16))) f32 stages[2][STEP][TILE + 4];
        return stages[operand];
    }

    static DEVICE int top() { return threadIdx.x / 16 * DOWN; }
    static DEVICE int left() { return threadIdx.x % 16 * 4; }

  public:
    static constexpr int BLOCK = THREADS;

    // a_at(row, step) and b_at(column, step) give the operands. Rows and columns count from the tile's corner.
    template <class Left, class Right>
    DEVICE void add(i64 k, Left a_at, bool a_k_is_dense, Right b_at, bool b_k_is_dense) {
        const auto a = stage_of(0), b = stage_of(1);
        UNROLL_BY(1) for (i64 first_k = 0; first_k < k; first_k += STEP) {
            stage<HEIGHT>(a, a_at, a_k_is_dense, first_k, k);
            stage<TILE>(b, b_at, b_k_is_dense, first_k, k);
            __syncthreads();
            f32 part[DOWN][4] = {};
            UNROLL for (int step = 0; step < STEP; step++)
                UNROLL for (int i = 0; i < DOWN; i++)
                    UNROLL for (int j = 0; j < 4; j++) part[i][j] += a[step][top() + i] * b[step][left() + j];
            UNROLL for (int i = 0; i < DOWN; i++)
                UNROLL for (int j = 0; j < 4; j++) sums[i][j] += part[i][j];
            __syncthreads();
        }
    }

    // Calls visit(sum, row, column) for each of the thread's.
    template <class Visit> DEVICE void for_each(Visit visit) {
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < 4; j++) visit(sums[i][j], top() + i, left() + j);
    }
};

// For a square tile. finish(row, column, sum) takes each of the thread's sums.
template <class Left, class Right, class Finish>
DEVICE void multiply_tile(i64 k, Left a_at, bool a_k_is_dense, Right b_at, bool b_k_is_dense, Finish finish) {
    TileSums<TILE> sums;
    sums.add(k, a_at, a_k_is_dense, b_at, b_k_is_dense);
    sums.for_each([&](f32 sum, int row, int column) { finish(row, column, sum); });
}
