// Embedding lookup. `grid` is that of y.
//
// Host defines: INDEX_T, NEARBY, T, THREADS, TURNS, VEC.

#include "elementwise.h"
#include "fault.h"

struct Params {
    Rows<const T> table;
    Rows<T> y;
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

// Where the table has `column` of a position's entry, or null if the index is bad.
DEVICE const T* in_entry(const Params& p, i64 position, i64 column) {
    const i64 entry = p.indices[position];
    return in_table(p, entry) ? p.table[entry] + column : nullptr;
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
    UNROLL for (int turn = 0; turn < TURNS; turn++) places[turn].store(p.y, vectors[turn]);
}
