// Deals the elements of a matrix out to threads, TURNS vectors of VEC each. Narrow vectors are limited by
// instructions, so with NEARBY a block divides once, and finds its vectors from there in 32 bits.
// Guaranteed by choose: every row starts aligned to a vector, and with NEARBY a block spans under 2³¹ elements.
//
// Host defines: NEARBY, THREADS, TURNS, VEC.

#pragma once

#include "prelude.h"

struct Grid {
    i64 rows, width;
};

// Where a vector lies. With NEARBY that is `ahead` elements and `down` ends of rows after the block's first.
struct Place {
    i64 top, left;
    int count;  // below VEC at the end of a row, and 0 past the last row
    u32 ahead = 0, down = 0, padded_width = 0;

    DEVICE i64 row() const { return top + down; }

    template <class E> DEVICE E* in(Rows<E> matrix) const {
        if (!NEARBY) return matrix[top] + left;
        return settled(matrix[top] + left) + (int)(ahead + down * ((u32)matrix.stride - padded_width));
    }

    template <class E> DEVICE Vec<E, VEC> load_at(const E* at) const {
        if (VEC == 1) return Vec<E, VEC>::load_if(NEARBY || count > 0, at);
        return count == VEC ? Vec<E, VEC>::load(at) : Vec<E, VEC>::gather(at, count);
    }

    template <class E> DEVICE void store(Rows<E> to, const Vec<E, VEC>& vector) const {
        E* at = in(to);
        // Unless its address is settled, NVRTC splits the vector into words.
        if (count == VEC) vector.store(VEC > 1 ? settled(at) : at);
        else if (VEC > 1) vector.scatter(at, count);
    }
};

// This thread's places. Neighbouring threads take neighbouring vectors, from one row into the next.
DEVICE void deal(Grid grid, Place (&places)[TURNS]) {
    constexpr u32 IN_BLOCK = TURNS * THREADS;
    const u64 per_row = (u64)(grid.width + VEC - 1) / VEC, first = (u64)blockIdx.x * IN_BLOCK;
    if constexpr (NEARBY) {
        const u64 top = first / per_row;
        const u32 start = first - top * per_row, vectors = least<u64>(grid.rows * per_row - first, IN_BLOCK);
        // To a block, all longer rows look alike.
        const u32 len = least<u32>(per_row, IN_BLOCK + 1), before = len - least<u32>(per_row - start, len);
        const u32 reciprocal = (1u << 31) / len + 1, last_count = (u32)(grid.width - 1) % VEC + 1;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            // Places past the last row lie on the last vector, so that loads need no condition.
            const u32 wanted = turn * THREADS + threadIdx.x, own = least(wanted, vectors - 1);
            const u32 index = before + own;
            const u32 down = (u64)(2 * index) * reciprocal >> 32;  // index / len, as index · len < 2³¹
            const int count = wanted >= vectors ? 0 : index - down * len == len - 1 ? last_count : VEC;
            places[turn] = {(i64)top, start * VEC, count, own * VEC, down, (u32)per_row * VEC};
        }
    } else {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const u64 vector = first + turn * THREADS + threadIdx.x;
            const i64 row = vector / per_row, column = (vector - row * per_row) * VEC;
            const bool exists = row < grid.rows && column < grid.width;
            places[turn] = {row, column, exists ? (int)least<i64>(grid.width - column, VEC) : 0};
        }
    }
}
