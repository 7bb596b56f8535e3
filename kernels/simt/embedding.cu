// Embedding lookup and its gradient. `grid` is the matrix that is written: y, or the table's gradient.
//
// Host defines: BACKWARD, COLUMNS, DST_T, INDEX_T, NEARBY, T, THREADS, TURNS, VEC.

#include "elementwise.h"
#include "fault.h"

struct Params {
    Rows<const T> src;  // the table, or dy
    Rows<DST_T> dst;
    const INDEX_T* indices;
    Fault* fault;
    Grid grid;
    i64 positions, entries;
};

DEVICE bool in_table(const Params& p, i64 index) { return (u64)index < (u64)p.entries; }

KERNEL(check_indices, 1024, 1) {
    await_earlier_kernels();
    u64 bad = NO_ROW;
    UNROLL_BY(8) for (i64 i = threadIdx.x; i < p.positions; i += 1024)
        if (!in_table(p, p.indices[i])) bad = least<u64>(bad, i);
    report_lowest(p.fault, BAD_INDEX, bad, p.indices, p.entries);
}

#if !BACKWARD

// Where the table has `column` of a position's entry, or null if the index is bad.
DEVICE const T* in_entry(const Params& p, i64 position, i64 column) {
    const i64 entry = p.indices[position];
    return in_table(p, entry) ? p.src[entry] + column : nullptr;
}

// At an odd width, 2²⁶ elements take 108 µs with 8 blocks, and 126 with the registers left free.
KERNEL(look_up, THREADS, NEARBY ? 8 : 1) {
    await_earlier_kernels();
    Place places[TURNS];
    deal(p.grid, places);
    Vec<T, VEC> vectors[TURNS] = {};
#if NEARBY
    // For each row of the block, the address to which a place's `ahead` is added.
    __shared__ const T* origins[TURNS * THREADS];
    const Place any = places[0];
    for (i64 down = threadIdx.x; any.top + down < p.grid.rows; down += THREADS) {
        const i64 column = any.left - down * any.padded_width;
        if (column + TURNS * THREADS * VEC <= 0) break;
        origins[down] = in_entry(p, any.top + down, column);
    }
    __syncthreads();
    UNROLL for (int turn = 0; turn < TURNS; turn++)
        if (const T* origin = origins[places[turn].down])
            vectors[turn] = places[turn].load_at(origin + places[turn].ahead);
#else
    UNROLL for (int turn = 0; turn < TURNS; turn++)
        if (const T* from = places[turn].count > 0 ? in_entry(p, places[turn].top, places[turn].left) : nullptr)
            vectors[turn] = places[turn].load_at(from);
#endif
    UNROLL for (int turn = 0; turn < TURNS; turn++) places[turn].store(p.dst, vectors[turn]);
}

#else

KERNEL(clear, THREADS, 1) {
    await_earlier_kernels();
    Place places[TURNS];
    deal(p.grid, places);
    UNROLL for (const Place& place : places) place.store(p.dst, Vec<DST_T, VEC>{});
}

// One block owns each used entry's columns and adds its rows in order, so no atomics decide the result.
// Owners are the entries, or the first position of each if positions are fewer. An owner marks its matches
// among WINDOW indices in a bitmap, then visits the marks; so the work has a term in positions ×
// min(positions, entries).
KERNEL(add_rows, THREADS, 1) {
    await_earlier_kernels();
    constexpr int WINDOW = 32 * THREADS, AT_ONCE = 4;
    __shared__ u32 marks[THREADS], used_words[THREADS / 32];
    const i64 tiles = (p.grid.width + THREADS * COLUMNS - 1) / (THREADS * COLUMNS),
              owner = blockIdx.x / tiles;
    const i64 left = blockIdx.x % tiles * THREADS * COLUMNS + threadIdx.x;
    const bool by_position = p.positions < p.entries;
    const i64 entry = by_position ? p.indices[owner] : owner;
    if (!in_table(p, entry)) return;

    f32 sums[COLUMNS] = {};
    bool any = false;
    for (i64 base = 0; base < p.positions; base += WINDOW) {
        __syncthreads();
        marks[threadIdx.x] = 0;
        if (threadIdx.x < THREADS / 32) used_words[threadIdx.x] = 0;
        __syncthreads();
        u32 matches = 0;
        UNROLL_GUARDED(32) for (int k = 0; k < 32; k++) {
            i64 position = base + k * THREADS + threadIdx.x;
            matches |= (u32)(position < p.positions && p.indices[position] == entry) << k;
        }
        for (; matches; matches &= matches - 1) {
            int i = (__ffs(matches) - 1) * THREADS + threadIdx.x;
            atomicOr(&marks[i / 32], 1u << i % 32);
            atomicOr(&used_words[i / 1024], 1u << i / 32 % 32);
        }
        __syncthreads();
        for (int group = 0; group < THREADS / 32; group++)
            for (u32 words = used_words[group]; words; words &= words - 1) {
                int word = group * 32 + __ffs(words) - 1;
                if (by_position && base + word * 32 + __ffs(marks[word]) - 1 < owner) return;
                any = true;
                for (u32 bits = marks[word]; bits;) {
                    Vec<T, 1> terms[AT_ONCE][COLUMNS];
                    UNROLL for (int k = 0; k < AT_ONCE; k++, bits &= bits - 1) {
                        const T* row = p.src[base + word * 32 + __ffs(bits) - 1] + left;
                        UNROLL for (int c = 0; c < COLUMNS; c++)
                            terms[k][c] = Vec<T, 1>::load_if(bits && left + c * THREADS < p.grid.width,
                                                             row + c * THREADS);
                    }
                    UNROLL for (int c = 0; c < COLUMNS; c++)
                        sums[c] += (terms[0][c][0] + terms[1][c][0]) + (terms[2][c][0] + terms[3][c][0]);
                }
            }
    }
    DST_T* row = p.dst[entry] + left;
    UNROLL for (int c = 0; c < COLUMNS; c++)
        if (any && left + c * THREADS < p.grid.width)
            write(row + c * THREADS, read(row + c * THREADS) + sums[c]);
}

#endif
