// Joins the splits of each query's keys. A block takes a query. Guaranteed by choose: at most THREADS splits and
// columns.
//
// Host defines: THREADS.

#include "attention.h"

KERNEL(attention_combine, THREADS, 1) {
    await_earlier_kernels();
    const u32 head = blockIdx.x / p.queries;
    const Query query = {(int)(head / p.heads), (int)(head % p.heads), (int)(blockIdx.x % p.queries)};
    const bool has_split = threadIdx.x < p.splits;
    const f32* own = query.partial(p, has_split ? threadIdx.x : 0);
    // Several threads share a column's splits, and load the first of theirs before the weights are known.
    constexpr int EARLY = 34;
    const int column = threadIdx.x % p.dim, share = threadIdx.x / p.dim, shares = THREADS / p.dim;
    const int splits = share < shares ? p.splits : 0;
    const f32 *const sums = query.partial(p, 0) + 2 + column, own_top = own[0], own_total = own[1];
    f32 early[EARLY];
    UNROLL for (int i = 0, split = share; i < EARLY; i++, split += shares)
        early[i] = split < splits ? sums[split * (p.dim + 2)] : 0;

    Reducer<THREADS> block;
    const f32 top = block.max(own_top), weight = has_split ? fast_exp2(own_top - base_of(top)) : 0;
    __shared__ f32 weights[THREADS], totals[THREADS];
    weights[threadIdx.x] = weight;
    const f32 factor = normalize(p, query, top, block.sum(weight * own_total), threadIdx.x == 0);
    f32 total = 0;
    int split = share;
    UNROLL for (int i = 0; i < EARLY; i++, split += shares)
        if (split < splits) total += weights[split] * early[i];
    UNROLL_BY(8) for (; split < splits; split += shares) total += weights[split] * sums[split * (p.dim + 2)];
    totals[threadIdx.x] = total;
    __syncthreads();
    if (share > 0) return;
    for (int other = 1; other < shares; other++) total += totals[other * p.dim + column];
    write(query.row(p.y) + column, total * factor);
}
