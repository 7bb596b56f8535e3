// The check of a grouped product's `ends`.

#pragma once

#include "fault.h"

// At least the first 32 threads call it. The last block does the work, since it has the least else to do.
// On tensor cores it comes after the product. Behind its branches ptxas 13.0 uses few uniform registers, and has
// predicated the coordinates of a TMA load on the wrong condition.
DEVICE void check_ends(Fault* fault, const i32* ends, int groups, int rows) {
    if (blockIdx.x + 1 < gridDim.x || threadIdx.x >= 32) return;
    UNROLL_BY(1) for (int group = threadIdx.x; group < groups; group += 32)
        if ((u32)ends[group] > (u32)rows || (group > 0 && ends[group] < ends[group - 1]))
            report(fault, BAD_GROUP_END, group, ends[group], (i64)rows + 1);
}
