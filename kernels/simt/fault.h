// Reports bad data to the host without trapping, which would kill the context.

#pragma once

#include "prelude.h"

// In host memory that the device maps. The host reads it once `kind` is set, then clears both words.
struct Fault {
    u32 claimed, kind;
    u64 row;
    i64 found, limit;
};

// The numbers of kernary's FaultKind.
enum FaultKind : u32 {
    BAD_LABEL = 1, BAD_INDEX, NON_FINITE_WEIGHT, BAD_SCALE, BAD_CODE, TOO_MANY_KEPT,
    BAD_EXPERT = 8, BAD_LENGTH, BAD_LOGITS, BAD_GROUP_END
};

DEVICE void report(volatile Fault* fault, FaultKind kind, u64 row, i64 found = 0, i64 limit = 0) {
    if (fault->claimed || atomicCAS((u32*)&fault->claimed, 0u, 1u)) return;
    fault->row = row;
    fault->found = found;
    fault->limit = limit;
    __threadfence_system();
    fault->kind = kind;
}

constexpr u64 NO_ROW = ~0ull;

DEVICE u64 lowest_in_block(u64 row) {
    __shared__ u64 lowest;
    if (threadIdx.x == 0) lowest = NO_ROW;
    __syncthreads();
    if (row != NO_ROW) atomicMin(&lowest, row);
    __syncthreads();
    return lowest;
}

// Reports the lowest `row` of any thread in the block, so that the error is the same on every run.
template <class Index>
DEVICE void report_lowest(Fault* fault, FaultKind kind, u64 row, const Index* values, i64 limit) {
    if (row == lowest_in_block(row) && row != NO_ROW) report(fault, kind, row, values[row], limit);
}
