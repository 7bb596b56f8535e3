// Hopper's copy engine, whose copies complete on a Barrier.
//
// Host defines: STAGES.

#pragma once

#include "../simt/prelude.h"

// The driver's description of a matrix, and of the size of the boxes that are copied from it.
struct alignas(64) TensorMap {
    u64 opaque[16];

    // The box at `row` and `column`, with zeros outside the matrix.
    DEVICE void start_copy(void* shared, int row, int column, Barrier& done) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
                     "l"(this), "r"(column), "r"(row), "r"(shared_address(&done))
                     : "memory");
    }

    // These two read no value, so they may come before await_earlier_kernels().
    DEVICE void prefetch_self() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
    DEVICE void prefetch(int row, int column) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this), "r"(column),
                     "r"(row));
    }
};

// A place in a ring of STAGES buffers. `lap` is the parity of its barriers' phase.
struct Ring {
    int stage = 0;
    u32 lap = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};
