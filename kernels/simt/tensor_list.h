// Work on a list of tensors in one launch. The table of up to CAPACITY tensors travels in the kernel's
// parameters, so nothing is uploaded and a graph records it. A block takes one chunk of CHUNK elements of one
// tensor.
//
// Host defines: CAPACITY, CHUNK.

#pragma once

#include "prelude.h"

constexpr int THREADS = 256, VEC = 4;

// Calls visit with `address` as a pointer to the type that `code` names.
template <class Visit> DEVICE void with_type(const void* address, u8 code, Visit visit) {
    if (code == CODE_F32) visit((const f32*)address);
    else if (code == CODE_F16) visit((const f16*)address);
    else visit((const bf16*)address);
}

// The last tensor that starts at or before `chunk`, which passes over empty ones.
template <class Entry> DEVICE int tensor_of(const Entry (&table)[CAPACITY], int count, u32 chunk) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (table[middle].first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return low;
}

// A thread's vector in a chunk. WHOLE ones are known to be complete and aligned.
template <bool WHOLE> struct Piece {
    i64 index;
    int count;

    template <class E> DEVICE Vec<E, VEC> load(const E* tensor) const {
        return WHOLE ? Vec<E, VEC>::load(tensor + index) : Vec<E, VEC>::gather(tensor + index, count);
    }

    template <class E> DEVICE void store(E* tensor, const Vec<E, VEC>& vector) const {
        if (WHOLE) vector.store(tensor + index);
        else vector.scatter(tensor + index, count);
    }

    template <class E> DEVICE void store(E* tensor, const f32 (&values)[VEC]) const {
        store(tensor, Vec<E, VEC>::round(values));
    }
    DEVICE bool has(int i) const { return WHOLE || i < count; }
};

// Calls use(piece, load(piece)) for this thread's vectors of a chunk, with AT_ONCE loads ahead of their uses.
template <int AT_ONCE, class Entry, class Load, class Use>
DEVICE void each_piece(const Entry& tensor, u32 chunk, Load load, Use use) {
    constexpr int SWEEP = THREADS * VEC;
    const i64 start = (i64)(chunk - tensor.first_chunk) * CHUNK;
    const int count = least<i64>(tensor.count - start, CHUNK), own = threadIdx.x * VEC;
    int done = 0;
    if (tensor.is_aligned) {
        for (; done + AT_ONCE * SWEEP <= count; done += AT_ONCE * SWEEP) {
            decltype(load(Piece<true>{})) loaded[AT_ONCE];
            UNROLL for (int k = 0; k < AT_ONCE; k++)
                loaded[k] = load(Piece<true>{start + done + k * SWEEP + own});
            UNROLL for (int k = 0; k < AT_ONCE; k++)
                use(Piece<true>{start + done + k * SWEEP + own}, loaded[k]);
        }
    }
    for (done += own; done < count; done += SWEEP) {
        Piece<false> piece = {start + done, count - done};
        use(piece, load(piece));
    }
}
