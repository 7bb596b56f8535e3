// Hopper's copy engine, and the barriers on which its copies complete. Shared memory is named by 32-bit addresses.
// The host defines STAGES.

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A phase ends once all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // For the last phase of this parity. A new barrier counts as having ended an odd one.
    DEVICE void wait(u32 parity) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     "@!ended bra again; }" ::"r"(shared_address(this)), "r"(parity)
                     : "memory");
    }
};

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
