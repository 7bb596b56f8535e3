// A run of memory that a block moves to or from shared memory in whole vectors of 16 bytes, wherever it starts.
// The copy starts as far into a vector, so its buffer needs one to spare.
//
// Host defines: T, THREADS.

#pragma once

#include "prelude.h"

constexpr int WHOLE = 16 / sizeof(T);

// E is T or const T. MOST_VECTORS, if known, unrolls the loops.
template <class E, int MOST_VECTORS = 0> class Span {
    E* global;
    T* shared;
    u32 count, head;  // its elements, and those before its first whole vector
    Vec<T, 1> arriving;

    DEVICE u32 vectors() const { return (count - head) / WHOLE; }
    // The few elements outside whole vectors go to one thread each.
    DEVICE u32 edge() const { return threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors() * WHOLE; }

    template <class Visit> DEVICE void each_vector(Visit visit) const {
        Words4 *in_memory = (Words4*)(global + head) + threadIdx.x,
               *on_chip = (Words4*)(shared + head) + threadIdx.x;
        if constexpr (MOST_VECTORS > 0) {
            UNROLL for (u32 first = 0; first < MOST_VECTORS; first += THREADS)
                if (first + threadIdx.x < vectors()) visit(in_memory + first, on_chip + first);
        } else {
            for (u32 first = 0; first + threadIdx.x < vectors(); first += THREADS)
                visit(in_memory + first, on_chip + first);
        }
    }

  public:
    DEVICE Span(E* global, u32 count, Words4* buffer) : global(global), count(count) {
        u32 lead = (u64)global % 16 / sizeof(T);
        shared = (T*)buffer + lead;
        head = least(count, (WHOLE - lead) % WHOLE);
    }

    DEVICE T* copy() const { return shared; }

    DEVICE void start_load() {
        each_vector([](Words4* from, Words4* to) { start_copy(to, from); });
        arriving = Vec<T, 1>::load_if(edge() < count, global + edge());
    }

    // The copy is whole after this, finish_copies() and a barrier.
    DEVICE void finish_load() const {
        if (edge() < count) arriving.store(shared + edge());
    }

    DEVICE void store() const {
        each_vector([](Words4* to, Words4* from) { *to = *from; });
        if (edge() < count) Vec<T, 1>::load(shared + edge()).store(global + edge());
    }
};
