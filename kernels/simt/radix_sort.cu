// One digit's pass of a stable sort of positions by their indices, with every bad index last. A block has THREADS keys,
// and a digit has THREADS values. Limited by latency.
//
// Host defines: INDEX_T, THREADS.

#include "sorted.h"

struct Params {
    const INDEX_T* indices;
    const Sorted* from;  // Null in the first pass.
    Sorted* to;
    u32* counts;  // For each digit, one for each chunk. Then the digits' totals.
    u32 len, entries, chunks, shift;
};

DEVICE Sorted own_item(const Params& p) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= p.len) return {NONE, NONE};
    return p.from ? p.from[at] : Sorted{(u32)least<u64>((i64)p.indices[at], p.entries), at};
}

DEVICE u32 digit_of(const Params& p, Sorted item) { return item.key == NONE ? NONE : (item.key >> p.shift) % THREADS; }
DEVICE u32* counts_of(const Params& p, u32 digit) { return p.counts + (u64)digit * p.chunks; }

// Leaves in `sums` the sum of each thread's `own` and all before it.
DEVICE void scan(u32 (&sums)[THREADS], u32 own) {
    for (u32 step = 1;; step *= 2) {
        __syncthreads();
        sums[threadIdx.x] = own;
        __syncthreads();
        if (step == THREADS) return;
        if (threadIdx.x >= step) own += sums[threadIdx.x - step];
    }
}

KERNEL(count_digits, THREADS, 1) {
    await_earlier_kernels();
    __shared__ u32 counts[THREADS];
    const u32 digit = digit_of(p, own_item(p));
    counts[threadIdx.x] = 0;
    __syncthreads();
    if (digit != NONE) atomicAdd(&counts[digit], 1u);
    __syncthreads();
    counts_of(p, threadIdx.x)[blockIdx.x] = counts[threadIdx.x];
}

// Each 32 threads turn a digit's counts into those of the earlier chunks.
KERNEL(scan_counts, THREADS, 1) {
    await_earlier_kernels();
    __shared__ u32 shares[THREADS];
    const u32 digit = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32, each = (p.chunks + 31) / 32;
    const u32 first = least(lane * each, p.chunks), end = least(first + each, p.chunks);
    u32 *const counts = counts_of(p, digit), sum = 0;
    UNROLL_BY(4) for (u32 chunk = first; chunk < end; chunk++) sum += counts[chunk];
    shares[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (u32 other = 0; other < lane; other++) sum += shares[threadIdx.x - lane + other];
    for (u32 chunk = first; chunk < end; chunk++) {
        const u32 count = counts[chunk];
        counts[chunk] = sum, sum += count;
    }
    if (lane == 31) counts_of(p, THREADS)[digit] = sum;
}

KERNEL(place_keys, THREADS, 1) {
    await_earlier_kernels();
    alignas(16) __shared__ u32 digits[THREADS], ends[THREADS];
    const Sorted item = own_item(p);
    const u32 digit = digits[threadIdx.x] = digit_of(p, item);
    u32 place = digit == NONE ? 0 : counts_of(p, digit)[blockIdx.x];
    scan(ends, counts_of(p, THREADS)[threadIdx.x]);
    if (digit == NONE) return;
    UNROLL_BY(8) for (u32 other = 0; other < threadIdx.x; other++) place += digits[other] == digit;
    p.to[place + (digit ? ends[digit - 1] : 0)] = item;
}
