// cluster.h's exchange for a kernel that makes one for each of many rows. The cluster's own barrier would
// also wait for the stores of the row before, and empty L1.
//
// Host defines: CLUSTER.

#pragma once

#include "cluster.h"

template <class Value> class Relay {
#if CLUSTER > 1
    // A block can be one exchange ahead of another, so exchanges alternate between two boxes.
    struct Box {
        Barrier filled;
        Value by_rank[CLUSTER];
    };
    u32 exchanges = 0;

    static DEVICE Box& box(u32 exchange) {
        __shared__ Box boxes[2];
        return boxes[exchange % 2];
    }

  public:
    // Takes the place of begin_cluster().
    DEVICE Relay() {
        if (threadIdx.x < 2) box(threadIdx.x).filled.init(1);
        cluster_arrive_relaxed();
    }

    // Every thread of the cluster takes part, and a block's threads synchronize between two calls.
    DEVICE const Value* exchange(const Value& own) {
        if (exchanges == 0) cluster_wait();
        Box& mine = box(exchanges);
        if (threadIdx.x == 0) mine.filled.arrive_expecting(sizeof(mine.by_rank));
        if (threadIdx.x < CLUSTER) mine.filled.post(threadIdx.x, &mine.by_rank[rank_in_cluster()], own);
        mine.filled.wait(exchanges++ / 2 % 2);
        return mine.by_rank;
    }
#else
  public:
    DEVICE const Value* exchange(const Value& own) { return &own; }
#endif
};
