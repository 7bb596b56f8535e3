// What the grouped products on tensor cores share: the walk over tiles, the gathering of rows, and a plain epilogue.
// With B_K_IS_OUTER the rows of `b` lie along K; otherwise the host gives its transpose.
// Guaranteed by choose: the rows of `a` and `b` are dense, made of aligned 16 bytes, and less than 2³² bytes apart. With
// C_ALIGNED, so are those of `c`. Those of `bias` are dense.
//
// Host defines: A_GATHERS, B_GATHERS, B_K_IS_OUTER, C_ALIGNED, C_T, OUTER, T, TILE_M, TILE_N.

#pragma once

#include "../simt/grouped.h"
#include "scheduler.h"
#include "shared_tile.h"

constexpr int TILE_K = 64;

// A group's work, from the tile's first row on.
struct Tile : Group {
    int left;
    DEVICE int steps() const { return (end_k - first_k + TILE_K - 1) / TILE_K; }
};

// Calls visit(Tile) for the block's share.
template <class Visit> DEVICE void for_each_output_tile(const Params& p, Visit visit) {
    TileScheduler<1> scheduler;
    for_each_group(p, [&](Group group) {
        const u32 down = (group.bottom - group.top + TILE_M - 1) / TILE_M, across = (p.n + TILE_N - 1) / TILE_N;
        scheduler.for_each_tile(down, across, [&](int i, int j) {
            visit(Tile{{group.index, group.top + i * TILE_M, group.bottom, group.first_k, group.end_k}, j * TILE_N});
        });
        return false;
    });
}

// The LEN lines of a factor that an output tile takes, one step along K after another.
template <int LEN, bool K_IS_OUTER, bool GATHERS, int THREAD_COUNT> struct Strip {
    static constexpr int ROWS = K_IS_OUTER ? TILE_K : LEN, COLUMNS = K_IS_OUTER ? LEN : TILE_K;
    static constexpr int ACROSS = COLUMNS / 8, ROWS_AT_ONCE = THREAD_COUNT / ACROSS, TURNS = ROWS / ROWS_AT_ONCE;
    static constexpr u32 NO_SOURCE = ~0u;
    typedef SharedTile<T, ROWS, COLUMNS> Stored;

    const Stack<const T>& factor;
    const int matrix, end_row;
    int row, column;
    // The thread's gathered rows. Those of the next step are on their way while this one's are copied.
    u32 sources[TURNS], next_sources[TURNS];

    DEVICE Strip(const Stack<const T>& factor, int matrix, int first_line, int end_line, const Tile& tile)
        : factor(factor), matrix(matrix), end_row(K_IS_OUTER ? tile.end_k : end_line),
          row(K_IS_OUTER ? tile.first_k : first_line), column(K_IS_OUTER ? first_line : 0) {
        if constexpr (GATHERS) look_up(sources, row);
        if constexpr (GATHERS && K_IS_OUTER) look_up(next_sources, row + TILE_K);
    }

    // With a row for each line.
    static DEVICE auto view(const Stored& stored) {
        if constexpr (K_IS_OUTER) return stored.view().transposed();
        else return stored.view();
    }

    // Whether TMA can bring this step. Rows past the end only make sums that are dropped, unless they lie along K.
    DEVICE bool is_a_box() const { return !GATHERS && (!OUTER || row + ROWS <= end_row); }

    // A thread's chunks are all in one column, so each takes a comparison and a multiply-add.
    DEVICE void start_copy(Stored& to) const {
        const u32 thread = threadIdx.x % THREAD_COUNT, own_column = column + thread % ACROSS * 8;
        const u32 height = own_column >= factor.width ? 0 : GATHERS ? factor.height : end_row;
        const u32 row_bytes = factor.row_stride * sizeof(T);
        const u8* const first = (const u8*)settled(factor.row(matrix, 0) + own_column);
        int turn = 0;
        cp_async<THREAD_COUNT>(to, thread, [&](int, int) {
            const u32 source = GATHERS ? sources[turn] : row + thread / ACROSS + turn * ROWS_AT_ONCE;
            turn++;
            return Chunk(first + (u64)source * row_bytes, source < height);
        });
    }

    DEVICE void advance() {
        (K_IS_OUTER ? row : column) += TILE_K;
        if constexpr (GATHERS && K_IS_OUTER) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) sources[turn] = next_sources[turn];
            look_up(next_sources, row + TILE_K);
        }
    }

  private:
    DEVICE void look_up(u32 (&found)[TURNS], int first_row) const {
        const int own = first_row + threadIdx.x % THREAD_COUNT / ACROSS;
        const i32* listed = factor.rows + own;
        UNROLL for (int turn = 0; turn < TURNS; turn++)
            found[turn] = own + turn * ROWS_AT_ONCE < end_row ? listed[turn * ROWS_AT_ONCE] : NO_SOURCE;
    }
};

// The two strips of an output tile, for THREAD_COUNT threads to copy.
template <int THREAD_COUNT> struct Strips {
    typedef Strip<TILE_M, OUTER, A_GATHERS, THREAD_COUNT> A;
    typedef Strip<TILE_N, B_K_IS_OUTER, B_GATHERS, THREAD_COUNT> B;
    struct Stage {
        typename A::Stored a;
        typename B::Stored b;
    };

    A a;
    B b;

    DEVICE Strips(const Params& p, const Tile& tile)
        : a(p.a, 0, tile.top, tile.bottom, tile), b(p.b, OUTER ? 0 : tile.index, tile.left, p.n, tile) {}
};

// To a warp's sums, which are from column `left` of `c` on. Starting them at the bias would serialize wgmma.
template <int ROWS, int COLUMNS>
DEVICE void add_bias(Accumulator<ROWS, COLUMNS>& sums, const Params& p, const Tile& tile, int left) {
    if (OUTER || !p.bias.data || tile.index == p.groups) return;
    const T* bias = p.bias.row(0, tile.index);
    sums.for_each([&](f32& sum, Position at) { sum += left + at.column < p.n ? read(bias + left + at.column) : 0; });
}

// Writes them straight from registers.
template <int ROWS, int COLUMNS>
DEVICE void write_sums(const Accumulator<ROWS, COLUMNS>& sums, const Params& p, const Tile& tile, int top, int left) {
    const int first = left + lane_index() % 4 * 2, room = p.n - first;
    UNROLL for (int i = 0; i < sums.DOWN; i++) {
        const int row = top + 8 * i + lane_index() / 4;
        if (row >= tile.bottom) continue;
        C_T* const to = p.c.row(tile.index, row) + first;
        UNROLL for (int j = 0; j < sums.ACROSS; j++) {
            const auto pair = Vec<C_T, 2>::round(sums.v[j][i]);
            if (!C_ALIGNED) pair.scatter(to + 8 * j, room - 8 * j);
            else if (8 * j < room) pair.store(to + 8 * j);
        }
    }
}
