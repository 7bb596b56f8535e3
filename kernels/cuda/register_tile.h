// Matrices that a warp holds in its registers, as mma.sync and wgmma take and give them.
//
// Both are grids of core matrices of eight rows. Lane 4g + t has the t-th quarter of row g of each, so the lane's
// rows are g, g + 8 and so on, and four neighbouring lanes share a row. Index them only in unrolled loops.

#pragma once

#include "../simt/prelude.h"

constexpr bool IS_FROM_AMPERE = __CUDA_ARCH__ >= 800;

// FP8, which only tensor cores read.
struct e4m3 {
    u8 bits;
};

DEVICE int lane_index() { return threadIdx.x % 32; }

// The compiler knows that this is the same in every lane.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// An operand. Its core matrices are 16 bytes wide, and one instruction takes two of them along K.
template <class T, int ROWS, int COLUMNS> struct RegisterTile {
    static constexpr int DOWN = ROWS / 8, ACROSS = COLUMNS * sizeof(T) / 16;
    static_assert(ROWS % 8 == 0 && COLUMNS * sizeof(T) % 16 == 0, "a tile is made of whole core matrices");
    u32 w[DOWN][ACROSS];
};

// Where a value lies in its tile. `lane_row` counts the lane's own rows, and may index an array in registers.
struct Position {
    int row, column, lane_row;
};

// A product's sums. Their core matrices are eight columns wide.
template <int ROWS, int COLUMNS> struct Accumulator {
    static constexpr int DOWN = ROWS / 8, ACROSS = COLUMNS / 8, COUNT = DOWN * ACROSS * 2;
    static_assert(ROWS % 16 == 0 && COLUMNS % 8 == 0, "an instruction gives 16 rows by 8 columns");
    f32 v[ACROSS][DOWN][2];

    // The lane's values, from 0 to COUNT. Each four are neighbours in the registers of one instruction.
    DEVICE f32& operator[](int n) { return v[n / 2 / DOWN][n / 2 % DOWN][n % 2]; }
    DEVICE f32 operator[](int n) const { return v[n / 2 / DOWN][n / 2 % DOWN][n % 2]; }

    // Calls visit(value, Position) for each of them.
    template <class Visit> DEVICE void for_each(Visit visit) {
        const int lane = lane_index();
        UNROLL for (int j = 0; j < ACROSS; j++)
            UNROLL for (int i = 0; i < DOWN; i++)
                UNROLL for (int side = 0; side < 2; side++)
                    visit(v[j][i][side], Position{8 * i + lane / 4, 8 * j + lane % 4 * 2 + side, i});
    }

    template <int WIDTH> DEVICE Accumulator<ROWS, WIDTH> columns(int first) const {
        Accumulator<ROWS, WIDTH> part;
        UNROLL for (int n = 0; n < part.COUNT; n++) part[n] = (*this)[first / 8 * DOWN * 2 + n];
        return part;
    }

    // To store, or to be the next product's operand. No value leaves its lane.
    template <class T> DEVICE RegisterTile<T, ROWS, COLUMNS> round() const {
        static_assert(sizeof(T) == 2);
        RegisterTile<T, ROWS, COLUMNS> tile;
        UNROLL for (int j = 0; j < ACROSS; j++)
            UNROLL for (int i = 0; i < DOWN; i++) tile.w[i][j] = Vec<T, 2>::round(v[j][i]).w[0];
        return tile;
    }
};
