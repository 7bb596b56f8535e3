// The check of a grouped product's `ends`.

#pragma once

#include "fault.h"

// Every thread calls it. The last block does the work, since it has the least else to do.
DEVICE void check_ends(Fault* fault, const i32* ends, int groups, int rows) {
    if (blockIdx.x + 1 < gridDim.x) return;
    UNROLL_BY(1) for (int group = threadIdx.x; group < groups; group += blockDim.x)
        if ((u32)ends[group] > (u32)rows || (group > 0 && ends[group] < ends[group - 1]))
            report(fault, BAD_GROUP_END, group, ends[group], (i64)rows + 1);
}
