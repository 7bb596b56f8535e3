// For rows that vectors of 16 bytes do not fit, such as those of an odd width. Blocks walk tiles of TILE_ROWS
// rows. A tile is one run of memory, so it can enter and leave shared memory in whole vectors wherever it
// starts, and the narrow accesses of norm_row.h stay on chip. The next tile loads while this one is computed.
// Guaranteed by choose: the rows of a tile follow each other in every operand, and shared memory has a
// buffer for each operand.
//
// Host defines: BACKWARD, BLOCKS, CLUSTER, GROUP, HAS_ADDEND, HAS_SIDE, PASSES, T, THREADS, VEC, VECS, WAVE.

#include "norm_row.h"
#include "span.h"

constexpr int TILE_ROWS = GROUPS * PASSES;
constexpr int BUFFER_VECTORS = THREADS * PASSES * VECS * VEC / WHOLE + 1;
static_assert(CLUSTER == 1 || TILE_ROWS == 1, "a block's shares of two rows are not one run of memory");
enum { X, OUT, DY, ADDEND = DY + BACKWARD, SIDE = ADDEND + HAS_ADDEND };

// One operand's part of a tile: `rows` rows, from `top` on.
template <class E> struct Part : Span<E, BUFFER_VECTORS - 1> {
    DEVICE Part(const Params& p, Rows<E> operand, i64 top, u32 rows, int buffer)
        : Span<E, BUFFER_VECTORS - 1>(operand[top] + first_column(p), rows * (end_column(p) - first_column(p)),
                                      chip() + buffer * BUFFER_VECTORS) {}

    DEVICE Rows<E> as_rows(const Params& p) const { return {this->copy() - first_column(p), p.width}; }
};

// The inputs of the tile that starts at row `top`.
struct Inputs {
    u32 rows;
    Part<const T> x, dy, addend;

    DEVICE Inputs(const Params& p, i64 top)
        : rows(top < p.rows ? least<i64>(p.rows - top, TILE_ROWS) : 0), x(p, p.x, top, rows, X),
          dy(p, p.dy, top, rows, DY), addend(p, p.addend, top, rows, ADDEND) {
        x.start_load();
        if (BACKWARD) dy.start_load();
        if (HAS_ADDEND) addend.start_load();
    }

    DEVICE void await() const {
        x.finish_load();
        if (BACKWARD) dy.finish_load();
        if (HAS_ADDEND) addend.finish_load();
        finish_copies();
        __syncthreads();
    }
};

// This thread's row of a tile. Neighbouring rows of 63 or 65 elements start in nearly the same bank of
// shared memory. Rows that are GROUP apart do not, for any odd number of vectors, so a wave takes those.
DEVICE int row_in_tile(int pass) {
    u32 turn = pass * GROUPS + (GROUPS > 1 ? threadIdx.x / GROUP : 0);
    constexpr u32 IN_WAVE = GROUP < WAVE ? WAVE / GROUP : 1;
    if (IN_WAVE == 1 || TILE_ROWS % WAVE != 0) return turn;
    return turn / WAVE * WAVE + turn % IN_WAVE * GROUP + turn % WAVE / IN_WAVE;
}

// The last tile's spare rows hold stale values. Their results never leave the chip, but must not be summed.
DEVICE bool is_row(const Params& tile, i64 row) { return !BACKWARD || TILE_ROWS == 1 || (int)row < (int)tile.rows; }

KERNEL(norm_rows, THREADS, BLOCKS) {
    await_earlier_kernels();
    RowReducer reducer;
    const i64 step = (i64)(gridDim.x / CLUSTER) * TILE_ROWS;
    i64 top = row_of_cluster() * TILE_ROWS;
    Inputs inputs(p, top);
    Affine affine[VECS];
    load_affine(p, affine);
    [[maybe_unused]] ColumnSums columns[VECS] = {};

    for (; inputs.rows > 0; top += step) {
        const Part<T> out(p, p.out, top, inputs.rows, OUT), side(p, p.side, top, inputs.rows, SIDE);
        Params tile = p;
        tile.rows = inputs.rows;
        tile.x = inputs.x.as_rows(p), tile.dy = inputs.dy.as_rows(p), tile.addend = inputs.addend.as_rows(p);
        tile.out = out.as_rows(p), tile.side = side.as_rows(p);

        inputs.await();
        [[maybe_unused]] Row x[PASSES], dy[PASSES], addend[PASSES];
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            load_row(tile, x[pass], tile.x, row_in_tile(pass), true);
#if BACKWARD
            load_row(tile, dy[pass], tile.dy, row_in_tile(pass), true);
            load_row(tile, addend[pass], tile.addend, row_in_tile(pass), HAS_ADDEND);
#else
            if (HAS_ADDEND) add_residual_row(tile, row_in_tile(pass), x[pass]);
#endif
        }
        __syncthreads();

        inputs = Inputs(p, top + step);
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            const int row = row_in_tile(pass);
#if BACKWARD
            backward_row(tile, reducer, row, x[pass], dy[pass], addend[pass], affine, columns);
#else
            forward_row(tile, reducer, row, x[pass], affine);
#endif
        }
        __syncthreads();
        out.store();
        if (HAS_SIDE) side.store();
    }
#if BACKWARD
    store_partials(p, columns);
#endif
}
