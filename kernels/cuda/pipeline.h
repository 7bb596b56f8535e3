// A ring of stages in shared memory, which a producer fills while consumer warps read the earlier ones. Each stage
// has two mbarriers: `full` completes when its bytes have landed, and `empty` when every consumer has released it.
// Both sides pass through the stages in the same order, and keep their places from one output tile to the next.
// From sm_90 on.

#pragma once

#include "shared_tile.h"

// The producer is one thread that uses TMA, or GATHERERS threads that use cp_async(), of which one also uses TMA.
// Those call finish_copies() before they exit. Where the producers of a cluster of SHARERS blocks multicast, a stage is
// empty only once it is so in all of them.
template <class Stage, int STAGE_COUNT, int CONSUMER_WARPS, int GATHERERS = 0, int SHARERS = 1> struct Pipeline {
    Stage stages[STAGE_COUNT];
    Barrier full[STAGE_COUNT], empty[STAGE_COUNT];

    // Every thread calls it, and then await_init() or a barrier as wide.
    DEVICE void init() {
        if (threadIdx.x >= STAGE_COUNT) return;
        full[threadIdx.x].init(1 + GATHERERS);
        empty[threadIdx.x].init(CONSUMER_WARPS * SHARERS);
    }

    DEVICE void await_init() const {
        if (SHARERS == 1) return __syncthreads();
        cluster_arrive();
        cluster_wait();
    }

    struct Cursor {
        int stage = 0;
        u32 phase = 0;

        DEVICE void advance() {
            if (++stage == STAGE_COUNT) stage = 0, phase ^= 1;
        }
    };

    // For each stage: acquire(), expect(), the copies, and commit().
    struct Producer {
        Pipeline& pipeline;
        Cursor next;

        DEVICE Stage& acquire() {
            pipeline.empty[next.stage].wait(next.phase ^ 1);
            return pipeline.stages[next.stage];
        }

        // One thread announces the bytes that TMA will bring, and gets the barrier to give it.
        DEVICE Barrier& expect(u32 bytes) {
            pipeline.full[next.stage].arrive_expecting(bytes);
            return pipeline.full[next.stage];
        }

        DEVICE void commit() {
            if constexpr (GATHERERS > 0)
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                             :
                             : "r"(shared_offset(&pipeline.full[next.stage]))
                             : "memory");
            next.advance();
        }

        // It keeps the block alive while the consumers of others have yet to release its stages.
        DEVICE void drain() {
            UNROLL_BY(1) for (int left = SHARERS > 1 ? STAGE_COUNT : 0; left > 0; left--, next.advance()) acquire();
        }
    };

    // A whole warp. It releases each stage once: before it waits for the next, or after that and before it waits again.
    // One lane speaks for all, so the last read must have ended in an mma, a wgmma_wait() or a __syncwarp().
    struct Consumer {
        Pipeline& pipeline;
        Cursor next;
        int current = NONE, previous = NONE;

        // Tells ptxas that every lane is at the same stage, so that descriptors stay in uniform registers.
        DEVICE void assume_uniform() { next.stage = __shfl_sync(~0u, next.stage, 0); }

        DEVICE const Stage& wait() {
            previous = current, current = next.stage;
            pipeline.full[current].wait(next.phase);
            if constexpr (GATHERERS > 0) fence_async_proxy();
            next.advance();
            return pipeline.stages[current];
        }

        DEVICE void release() {
            pipeline.release(current);
            current = NONE;
        }

        // It does nothing if there was none, or if that one has had its release().
        DEVICE void release_previous() { pipeline.release(previous); }
    };

    DEVICE Producer producer() { return {*this}; }
    DEVICE Consumer consumer() { return {*this}; }

  private:
    static constexpr int NONE = -1;

    // One flat condition becomes a predicate. A branch between two running wgmma would serialize them.
    DEVICE void release(int stage) {
        if (stage >= 0 && lane_index() < SHARERS) SHARERS > 1 ? empty[stage].arrive_in(lane_index()) : empty[stage].arrive();
    }
};

// On sm_90, the producer's warpgroup can hand its registers to the consumers. Each whole warpgroup calls one of these,
// first in its own branch of one `if`, with what each of its threads is to have.
template <int COUNT> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
