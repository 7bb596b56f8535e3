// A block's product of two panels of TILE rows, down · acrossᵀ, STEP columns at a time through shared memory.
// While the waves multiply one step, the next is on its way into registers: four vectors a thread of each
// panel. A row of a panel reaches only its own results, so rows past a matrix's end may hold anything.
//
// Host defines: T, TILE, WAVE.

#pragma once

#include "matrix_core.h"
#include "unaligned.h"

constexpr int STEP = 64, THREADS = 2 * TILE;
// As many as fit in 64 KiB of shared memory.
constexpr int RESIDENT_BLOCKS = 256 / TILE;

// One step of a panel. The 16-byte shares of a row are permuted, so that neither 8 neighbouring rows, nor
// RDNA3's order of them, nor 8 rows that are 8 apart meet in a bank.
struct alignas(16) Stage {
    T elements[TILE][STEP];

    DEVICE T* at(u32 row, u32 column) {
        const u32 permutation = (row ^ (row >> 1 & 4) ^ row >> 4) % 8;
        return &elements[row][column ^ permutation * 8];
    }
};

// Feeds the rows from `top` on of a matrix that is dense along K, or else along its rows. `stride` is the
// other one.
template <bool ALONG_K> class Panel {
    i64 stride;
    bool has_whole_vectors;
    // The first element of this thread's first vector, and the matrix's last row. Both rows count from `top`.
    int row, column, last_row;
    const T* sources[4];
    Share vectors[4];

    DEVICE const T* source(int i, i64 k) const { return sources[i] + (ALONG_K ? k : k * stride); }

    // The thread's four vectors are 8 rows of 4 columns.
    DEVICE void stage_transposed(Stage& to) const {
        UNROLL for (int i = 0; i < 8; i++) {
            Vec<T, 4> four;
            UNROLL for (int j = 0; j < 2; j++)
                four.w[j] = join_halves(vectors[2 * j].w[i / 2], vectors[2 * j + 1].w[i / 2], i % 2);
            four.store(to.at((u32)(row + i) % TILE, column));
        }
    }

  public:
    DEVICE Panel(const T* matrix, i64 stride, i64 top, i64 rows)
        : stride(stride),
          has_whole_vectors(ALONG_K || rows >= 8),
          last_row(least<i64>(rows - top, TILE) - 1) {
        const u32 thread = threadIdx.x;
        row = ALONG_K ? thread / 8 : thread / 128 * 64 + thread % 8 * 8;
        column = ALONG_K ? thread % 8 * 8 : thread / 8 % 16 * 4;
        // A vector that would cross the matrix's end moves back instead. What it then holds of the rows above
        // `top` wraps round to the stage's last rows, which are past the end.
        if (!ALONG_K && has_whole_vectors) row = least(row, last_row - 7);
        UNROLL for (int i = 0; i < 4; i++)
            sources[i] = ALONG_K ? matrix + (top + least(row + i * TILE / 4, last_row)) * stride + column
                                 : matrix + top + row + (column + i) * stride;
    }

    DEVICE bool needs_guards() const { return !has_whole_vectors; }

    DEVICE void fetch(i64 k) {
        UNROLL for (int i = 0; i < 4; i++) vectors[i] = load_unaligned<8>(source(i, k));
    }

    // With zeros from column `end` on.
    DEVICE void fetch_guarded(i64 k, i64 end) {
        const int columns = least<i64>(end - k, STEP) - column;
        const int rows = last_row + 1 - row;
        UNROLL for (int i = 0; i < 4; i++)
            vectors[i] = load_up_to<8>(source(i, k), ALONG_K ? columns : i < columns ? rows : 0);
    }

    DEVICE void stage(Stage& to) const {
        if (!ALONG_K) return stage_transposed(to);
        UNROLL for (int i = 0; i < 4; i++) vectors[i].store(to.at(row + i * TILE / 4, column));
    }
};

// Each wave owns DOWN by ACROSS squares of 16×16 results.
struct TileProduct {
    static constexpr int WAVES_ACROSS = THREADS / WAVE / 2;
    static constexpr int DOWN = TILE / 2 / 16, ACROSS = TILE / WAVES_ACROSS / 16;
    i64 top, left;
    const int wave_top = wave_in_block() / WAVES_ACROSS * DOWN * 16;
    const int wave_left = wave_in_block() % WAVES_ACROSS * ACROSS * 16;
    Sums sums[DOWN][ACROSS] = {};

    static DEVICE u32 tiles_along(i64 length) { return (length + TILE - 1) / TILE; }

    // Tiles are numbered down bands of 8, so that blocks that run together share their panels in L2.
    DEVICE TileProduct(u32 tile, i64 rows, i64 columns) {
        const u32 down = tiles_along(rows), band = least(down, 8u), band_tiles = band * tiles_along(columns);
        const u32 first = tile / band_tiles * band, height = least(down - first, band);
        const u32 within = tile % band_tiles;
        top = (i64)(first + within % height) * TILE;
        left = (i64)(within / height) * TILE;
    }

    // The row of this lane's sums[i][j], and the first of their columns.
    DEVICE i64 row(int i) const { return top + wave_top + i * 16 + right_row(); }
    DEVICE i64 column(int j) const { return left + wave_left + j * 16 + first_sum_row(); }

    template <class Down, class Across> DEVICE void add(Down down, Across across, i64 k, i64 end) {
        __shared__ Stage down_stage, across_stage;
        auto add_step = [&](bool fetches_next) __attribute__((always_inline)) {
            down.stage(down_stage);
            across.stage(across_stage);
            __syncthreads();
            // Not before the barrier, which on RDNA waits for loads.
            if (fetches_next) down.fetch(k + STEP), across.fetch(k + STEP);
            UNROLL for (int column = 0; column < STEP; column += GROUPS * 8)
                add_columns(down_stage, across_stage, column);
            __syncthreads();
        };
        // Guards stay out of the main loop, where they would make each load wait for the ones before.
        if (k + STEP <= end && !down.needs_guards() && !across.needs_guards()) {
            down.fetch(k), across.fetch(k);
            for (; k + STEP <= end; k += STEP) add_step(k + 2 * STEP <= end);
        }
        for (; k < end; k += STEP) {
            down.fetch_guarded(k, end), across.fetch_guarded(k, end);
            add_step(false);
        }
    }

  private:
    DEVICE void add_columns(Stage& down, Stage& across, int column) {
        auto operand = [column](Stage& stage, int row) {
            return Operand::of([&](int group) { return Share::load(stage.at(row, column + group * 8)); });
        };
        Operand lefts[ACROSS];
        UNROLL for (int j = 0; j < ACROSS; j++) lefts[j] = operand(across, wave_left + j * 16 + left_row());
        UNROLL for (int i = 0; i < DOWN; i++) {
            const Operand right = operand(down, wave_top + i * 16 + right_row());
            UNROLL for (int j = 0; j < ACROSS; j++) multiply_add(sums[i][j], lefts[j], right);
        }
    }
};
