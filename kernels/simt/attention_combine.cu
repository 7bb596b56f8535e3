// Joins the splits of each query's keys. A block takes a query. Guaranteed by choose: at most THREADS splits.
//
// Host defines: THREADS.

#include "attention.h"

KERNEL(attention_combine, THREADS, 1) {
    await_earlier_kernels();
    const u32 head = blockIdx.x / p.queries;
    const Query query = {(int)(head / p.heads), (int)(head % p.heads), (int)(blockIdx.x % p.queries)};
    const bool has_split = threadIdx.x < p.splits;
    const f32* own = query.partial(p, has_split ? threadIdx.x : 0);
    Reducer<THREADS> block;
    const f32 top = block.max(own[0]), weight = has_split ? fast_exp2(own[0] - base_of(top)) : 0;
    __shared__ f32 weights[THREADS];
    weights[threadIdx.x] = weight;
    const f32 factor = normalize(p, query, top, block.sum(weight * own[1]), threadIdx.x == 0);
    for (int column = threadIdx.x; column < p.dim; column += THREADS) {
        const f32* sums = query.partial(p, 0) + 2 + column;
        f32 total = 0;
        UNROLL_BY(16) for (int split = 0; split < p.splits; split++)
            total += weights[split] * sums[split * (p.dim + 2)];
        write(query.row(p.y) + column, total * factor);
    }
}
