// For kernels in which a cluster of CLUSTER blocks shares a row. With ON_CHIP each block keeps its share in
// shared memory, so memory is read once however many passes there are; without, every pass reads it again.
//
// Host defines: CLUSTER.

#pragma once

#include "prelude.h"

DEVICE u32 rank_in_cluster() { return blockIdx.x % CLUSTER; }
DEVICE i64 row_of_cluster() { return blockIdx.x / CLUSTER; }

DEVICE Words4* chip() {
    extern __shared__ Words4 dynamic_shared[];
    return dynamic_shared;
}

// Tells the others that this block has started, or has read what an exchange() gave, and so that they may write to it.
DEVICE void begin_cluster() {
    if (CLUSTER > 1) cluster_arrive();
}

// Hands this block's `own` to the others and returns those of all, by rank. Each call follows a begin_cluster().
// Each block posts rather than fetches, so none has to outlive another's reads.
template <class Value> DEVICE const Value* exchange(const Value& own) {
    if constexpr (CLUSTER == 1) {
        return &own;
    } else {
        __shared__ Value posted[CLUSTER];
        cluster_wait();
        if (threadIdx.x < CLUSTER) *in_block(&posted[rank_in_cluster()], threadIdx.x) = own;
        cluster_arrive();
        cluster_wait();
        return posted;
    }
}
