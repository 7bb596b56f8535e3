// Finding the greatest values of a row. A cluster of blocks takes a row.
//
// Host defines: CLUSTER, T, THREADS, WAVE.

#pragma once

#include "cluster.h"

constexpr u32 NAN_KEY = ~0u;
constexpr int ROW_THREADS = CLUSTER * THREADS, WAVES = THREADS / WAVE;

DEVICE int thread_in_row() { return rank_in_cluster() * THREADS + threadIdx.x; }

// Keys are in the order of their values, with NaN last. None is 0.
DEVICE u32 key_of(f32 value) {
    const u32 bits = value == 0 ? 0 : __float_as_uint(value);
    return value != value ? NAN_KEY : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A key above its column's complement, so that the leftmost of equals is the greatest. 0 is no entry.
typedef u64 Entry;
DEVICE u32 column_of(Entry entry) { return ~(u32)entry; }

// The greatest up to `bound` among the columns from `first` on, `stride` apart.
DEVICE Entry greatest_of(const T* row, i64 width, i64 first, i64 stride, Entry bound) {
    Entry best = 0;
    UNROLL_BY(16) for (i64 column = first; column < width; column += stride) {
        const Entry entry = (Entry)key_of(read(row + column)) << 32 | ~(u32)column;
        if (entry <= bound && entry > best) best = entry;
    }
    return best;
}

// Among each run of LANES lanes.
template <int LANES> DEVICE Entry greatest_in_lanes(Entry own) {
    const auto traded = [](u32 word, int step) { return __float_as_uint(shuffle_xor(__uint_as_float(word), step)); };
    UNROLL for (int step = 1; step < LANES; step *= 2) {
        const Entry other = (Entry)traded(own >> 32, step) << 32 | traded(own, step);
        own = other > own ? other : own;
    }
    return own;
}

// Successive calls take `buffer` 0 and 1 in turn, so that one barrier each is enough.
DEVICE Entry greatest_in_block(Entry own, int buffer) {
    __shared__ Entry of_waves[2][WAVES];
    own = greatest_in_lanes<WAVE>(own);
    if (threadIdx.x % WAVE == 0) of_waves[buffer][threadIdx.x / WAVE] = own;
    __syncthreads();
    return greatest_in_lanes<WAVES>(of_waves[buffer][threadIdx.x % WAVES]);
}

// It comes after begin_cluster(), and takes buffer 0.
DEVICE Entry greatest_in_cluster(Entry own) {
    Entry best = greatest_in_block(own, 0);
    const Entry* of_blocks = exchange(best);
    UNROLL for (int rank = 0; rank < CLUSTER; rank++) best = of_blocks[rank] > best ? of_blocks[rank] : best;
    return best;
}
