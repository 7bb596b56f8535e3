// Finding the greatest values of a row. A block of THREADS takes a row.
//
// Host defines: T, THREADS.

#pragma once

#include "prelude.h"

constexpr u32 NAN_KEY = ~0u;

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

DEVICE Entry greatest_in_block(Reducer<THREADS>& block, Entry own) {
    const auto greatest = [&](u32 word) {
        f32 bits[1] = {__uint_as_float(word)};
        block.reduce(bits, [](f32 a, f32 b) { return __float_as_uint(a) > __float_as_uint(b) ? a : b; });
        return __float_as_uint(bits[0]);
    };
    const u32 key = greatest(own >> 32);
    return (Entry)key << 32 | greatest(own >> 32 == key ? (u32)own : 0);
}
