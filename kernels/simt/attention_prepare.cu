// What comes before the gradients of attention.
//
// Host defines: T, THREADS, VECTOR.

#include "attention.h"

// Eight threads take a query. Limited by reading `y` and `dy`.
KERNEL(attention_statistics, THREADS, 1) {
    await_earlier_kernels();
    constexpr int TEAM = 8;
    const u32 blocks = p.padded_queries / (THREADS / TEAM), head = blockIdx.x / blocks;
    const int index = blockIdx.x % blocks * (THREADS / TEAM) + threadIdx.x / TEAM;
    const Query query = {(int)(head / p.heads), (int)(head % p.heads), index};
    const f32 lse = index < p.queries ? p.lse[query.number(p, p.queries)] : -INFINITE;
    f32 sum = 0;
    UNROLL_BY(2) for (int column = threadIdx.x % TEAM * VECTOR; column < (index < p.queries ? p.dim : 0);
        column += TEAM * VECTOR) {
        const auto y = Vec<T, VECTOR>::load(query.row(p.y) + column);
        const auto dy = Vec<T, VECTOR>::load(query.row(p.dy) + column);
        UNROLL for (int i = 0; i < VECTOR; i++) sum += y[i] * dy[i];
    }
    sum = Reducer<TEAM, THREADS>().sum(sum);
    if (threadIdx.x % TEAM == 0) *query.statistic(p) = {lse == -INFINITE ? INFINITE : lse * LOG2_E, sum};
}

// A block takes a tile of keys.
KERNEL(attention_readers, THREADS, 1) {
    await_earlier_kernels();
    const int batch = blockIdx.x / p.tiles, top = blockIdx.x % p.tiles * p.tile_rows;
    Range own = Range::none();
    for (int query = threadIdx.x; query < p.queries; query += THREADS)
        if (!visible(p, batch, query).within({top, top + p.tile_rows}).is_empty()) own = own.joined({query, query + 1});
    __shared__ Range found[THREADS];
    found[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLL_BY(4) for (int thread = 1; thread < THREADS; thread++) own = own.joined(found[thread]);
    p.readers[blockIdx.x] = own;
}

// A block takes a head.
KERNEL(attention_dsinks, THREADS, 1) {
    await_earlier_kernels();
    const int head = blockIdx.x;
    const f32 sink = sink_of(p, head);
    LongSum sum;
    for (int batch = 0; batch < p.batch; batch++)
        for (int index = threadIdx.x; index < p.queries; index += THREADS) {
            const Statistic own = *Query{batch, head, index}.statistic(p);
            sum.add(-fast_exp2(sink - own.lse) * own.y_dot_dy);
        }
    const f32 total = Reducer<THREADS>().sum(sum.total);
    if (threadIdx.x > 0) return;
    if (p.sinks_are_f32) write((f32*)p.dsinks + head, total);
    else write((T*)p.dsinks + head, total);
}
