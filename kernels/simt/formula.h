// What a pass of a formula runs on. The host generates the pass as a struct for run(), below.
//
// A group of GROUP threads owns a segment of a row, and holds it in registers as VECS vectors of VEC elements each.
// A thread keeps the loads of ROWS rows in flight. With LOOPS it goes on through the rows, in the same columns, so
// that their sums stay in registers too. Limited by memory bandwidth.
//
// To reduce a row, its segments are the blocks of a cluster. With SPLIT they are too many for that: each sweep is
// then a launch of its own, and combine.cu joins the segments' results between two.
//
// With NARROW, a group is 2^`group_log2` lanes of a wave, and GROUP is only its bound. One variant then serves many widths.
//
// With RAGGED, a row need not start or end on a vector. The few elements outside its whole vectors go to one thread
// each. Guaranteed by choose: a row starts equally far into a vector in every tensor, and so do all rows of a thread.
//
// Host defines: CLUSTER, GROUP, LOOPS, NARROW, RAGGED, ROWS, SPLIT, TENSORS, THREADS, UNIFORMS, VEC, VECS, WAVE.

#pragma once

#include "relay.h"

struct Params {
    i64 rows, width, row_step;  // a thread's rows are `row_step` apart
    u32 segments, segment_vectors;
    u32 group_log2;
    u32 row_phase;  // a row's stride, modulo VEC
    u32 sweep;      // with SPLIT, the one to run
    // For combine.cu, by [reduction][block], [reduction][term][column] and [reduction][row][segment].
    f32 *total_parts, *column_parts, *row_parts;
    const f32* row_results;  // [reduction][row]
    Rows<void> tensors[TENSORS];
    f32 uniforms[UNIFORMS];
};

struct Sum {
    static DEVICE f32 identity() { return 0; }
    DEVICE f32 operator()(f32 a, f32 b) const { return a + b; }
};

struct Max {
    static DEVICE f32 identity() { return -INFINITE; }
    DEVICE f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
};

DEVICE f32 rounded_to_bf16(f32 x) { return __uint_as_float(round_to_bf16_pair(0, x)); }
DEVICE f32 rounded_to_f16(f32 x) { return f16_bits_to_f32((u16)round_to_f16_pair(x, 0)); }

template <class E, int N> DEVICE auto element(const Vec<E, N>& vector, int i) {
    if constexpr (same_type<E, i64>) return (i64)((u64)vector.w[2 * i + 1] << 32 | vector.w[2 * i]);
    else if constexpr (same_type<E, i32>) return (i64)(i32)vector.w[i];
    else return vector[i];
}

// A thread's part of a row.
template <class E> struct Held {
    Vec<E, VEC> vectors[VECS];
    Vec<E, 1> edge;
};

// A thread's part of a reduction down each column.
template <class Op> struct ColumnParts {
    f32 vectors[VECS][VEC], edge[1];

    DEVICE ColumnParts() : edge{Op::identity()} {
        UNROLL for (int i = 0; i < VECS * VEC; i++) vectors[i / VEC][i % VEC] = Op::identity();
    }
};

// These two are the places that a sweep visits. `of` picks their share of a Held or ColumnParts.
struct WholeVector {
    static constexpr int LEN = VEC;
    i64 first;
    int index, group;

    DEVICE i64 column() const { return first + index * group * VEC; }
    template <class E> DEVICE E* in(E* row) const { return settled(row + first) + index * group * VEC; }
    template <class Parts> DEVICE auto& of(Parts& parts) const { return parts.vectors[index]; }
};

struct EdgeElement {
    static constexpr int LEN = 1;
    i64 first;

    DEVICE i64 column() const { return first; }
    template <class E> DEVICE E* in(E* row) const { return row + first; }
    template <class Parts> DEVICE auto& of(Parts& parts) const { return parts.edge; }
};

// Where in a vector `label` is, or else its length. Each element then takes one comparison of 32 bits.
template <class Place> DEVICE int place_of(i64 label, Place at) { return least<u64>((u64)label - at.column(), at.LEN); }

// A thread's columns, and its way to memory and to the other threads. A row past the last has no elements, but takes
// part in reductions.
class Tile {
    static constexpr int MOST_VALUES = Reducer<GROUP, THREADS>::MOST_VALUES;
    struct Values {
        f32 of[MOST_VALUES];
    };

    const Params& p;
    const u32 band, segment, lane = threadIdx.x & (group() - 1);
    i64 first_column, edge_column = -1;
    int vectors_left;  // in the segment, from this thread's first on
    Reducer<GROUP, THREADS> reducer;
    Reducer<THREADS> block_reducer;
    Relay<Values> relay;

    DEVICE int group() const { return NARROW ? 1 << p.group_log2 : GROUP; }
    DEVICE u32 groups_in(u32 threads) const { return NARROW ? threads >> p.group_log2 : threads / GROUP; }

    template <class E> DEVICE E* row_of(int tensor, i64 row) const {
        return (E*)p.tensors[tensor].data + row * p.tensors[tensor].stride;
    }

    template <class Visit> DEVICE void each_if(bool is_wanted, Visit visit) const {
        const int left = is_wanted ? vectors_left : 0;
        UNROLL for (int v = 0; v < VECS; v++)
            if (v * group() < left) visit(WholeVector{first_column, v, group()});
        if constexpr (RAGGED)
            if (is_wanted && edge_column >= 0) visit(EdgeElement{edge_column});
    }

  public:
    DEVICE Tile(const Params& p) : p(p), band(blockIdx.x / p.segments), segment(blockIdx.x - band * p.segments) {
        const u32 head = RAGGED ? least<u64>((0 - (u32)first_row() * p.row_phase) % VEC, p.width) : 0;
        const i64 vectors = (u64)(p.width - head) / VEC, first = (u64)segment * p.segment_vectors;
        first_column = head + (first + lane) * VEC;
        vectors_left = (int)least<i64>(vectors - first, p.segment_vectors) - (int)lane;
        if (RAGGED && segment == 0 && lane < (u32)(p.width - vectors * VEC))
            edge_column = (int)lane < (int)head ? lane : lane + vectors * VEC;
    }

    DEVICE i64 first_row_of_block() const { return (i64)band * groups_in(THREADS); }
    DEVICE i64 first_row() const { return first_row_of_block() + (THREADS > GROUP ? groups_in(threadIdx.x) : 0); }
    DEVICE bool runs(u32 sweep) const { return !SPLIT || p.sweep == sweep; }

    // Calls visit(place) for this thread's places in a row.
    template <class Visit> DEVICE void each(i64 row, Visit visit) const { each_if(row < p.rows, visit); }

    template <class E> DEVICE Held<E> load(int tensor, i64 row, bool is_needed) const {
        Held<E> held = {};
        const E* from = row_of<E>(tensor, row);
        each_if(is_needed && row < p.rows, [&](auto at) { at.of(held) = Vec<E, at.LEN>::load(at.in(from)); });
        // The next turn's rows wait in L2, which costs no registers.
        if constexpr (LOOPS) {
            const i64 next = row + ROWS * p.row_step;
            each_if(is_needed && next < p.rows, [&](auto at) { prefetch(at.in(row_of<E>(tensor, next))); });
        }
        return held;
    }

    template <class E> DEVICE Held<E> load_per_column(int tensor) const {
        Held<E> held = {};
        each_if(true, [&](auto at) {
            const E* from = at.in((const E*)p.tensors[tensor].data);
            at.of(held) = RAGGED ? Vec<E, at.LEN>::gather(from, at.LEN) : Vec<E, at.LEN>::load(from);
        });
        return held;
    }

    template <class E> DEVICE Vec<E, 1> load_per_row(int tensor, i64 row) const {
        return Vec<E, 1>::load_if(row < p.rows, (const E*)p.tensors[tensor].data + row);
    }

    template <class E> DEVICE Vec<E, 1> load_one(int tensor) const {
        return Vec<E, 1>::load((const E*)p.tensors[tensor].data);
    }

    template <class E, class Place, int N> DEVICE void store(int tensor, i64 row, Place at, const f32 (&values)[N]) const {
        write(at.in(row_of<E>(tensor, row)), values);
    }

    template <class E> DEVICE void store_per_row(int tensor, i64 row, f32 value) const {
        if (row < p.rows && segment == 0 && lane == 0) write((E*)p.tensors[tensor].data + row, value);
    }

    // Turns this thread's parts of a sweep's reductions, numbered from `first` on, into the row's results.
    template <class Op, int N> DEVICE void reduce_row(u32 sweep, int first, i64 row, f32 (&x)[N]) {
        if (runs(sweep)) reducer.reduce(x, Op(), group());
        if constexpr (SPLIT) {
            if (row >= p.rows) return;
            UNROLL for (int i = 0; i < N; i++) {
                const i64 result = (first + i) * p.rows + row;
                if (p.sweep > sweep) x[i] = p.row_results[result];
                if (p.sweep == sweep && lane == 0) p.row_parts[result * p.segments + segment] = x[i];
            }
        } else if constexpr (CLUSTER > 1) {
            Values own = {};
            UNROLL for (int i = 0; i < N; i++) own.of[i] = x[i], x[i] = Op::identity();
            const Values* blocks = relay.exchange(own);
            UNROLL for (int rank = 0; rank < CLUSTER; rank++)
                UNROLL for (int i = 0; i < N; i++) x[i] = Op()(x[i], blocks[rank].of[i]);
        }
    }

    template <class Op> DEVICE void store_total_part(int reduction, f32 part) {
        f32 x[1] = {part};
        // Two reducers of one shape would share their shared memory.
        if constexpr (THREADS == GROUP) reducer.reduce(x, Op());
        else block_reducer.reduce(x, Op());
        if (threadIdx.x == 0) p.total_parts[(i64)reduction * gridDim.x + blockIdx.x] = x[0];
    }

    // Each group gives a term, except that the groups of a wave give one between them if their columns are the same.
    template <class Op> DEVICE void store_column_parts(int reduction, ColumnParts<Op>& parts) const {
        constexpr int TEAM = GROUP < WAVE && !RAGGED ? WAVE : GROUP, TEAMS = THREADS / TEAM;
        UNROLL for (int step = GROUP; step < TEAM; step *= 2)
            UNROLL for (int i = 0; i < VECS * VEC; i++) {
                f32& part = parts.vectors[i / VEC][i % VEC];
                part = Op()(part, shuffle_xor(part, step));
            }
        const i64 term = (reduction * (p.row_step / (THREADS / GROUP)) + band) * TEAMS + threadIdx.x / TEAM;
        each_if(threadIdx.x % TEAM < GROUP, [&](auto at) {
            const auto vector = Vec<f32, at.LEN>::round(at.of(parts));
            if (RAGGED) vector.scatter(at.in(p.column_parts + term * p.width), at.LEN);
            else vector.store(at.in(p.column_parts + term * p.width));
        });
    }
};

// A Pass is made from the tile. It has `Inputs load(tile, row)`, `compute(p, tile, row, inputs)`, and
// `finish(tile)` for what spans rows.
template <class Pass> DEVICE void run(const Params& p) {
    Tile tile(p);
    await_earlier_kernels();
    typename Pass::Inputs inputs[ROWS];
    UNROLL for (int k = 0; k < ROWS; k++) inputs[k] = Pass::load(tile, tile.first_row() + k * p.row_step);
    Pass pass(tile);
    i64 down = 0;
    do {
        UNROLL for (int k = 0; k < ROWS; k++, down += p.row_step) {
            pass.compute(p, tile, tile.first_row() + down, inputs[k]);
            if (LOOPS) inputs[k] = Pass::load(tile, tile.first_row() + down + ROWS * p.row_step);
        }
    } while (LOOPS && tile.first_row_of_block() + down < p.rows);
    pass.finish(tile);
}
