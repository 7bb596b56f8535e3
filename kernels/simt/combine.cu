// Finishes reductions from the parts that the blocks of an earlier kernel left, in a fixed order. A block takes
// `across` results of one job, and its threads share their terms. Limited by latency.
//
// Host defines: CAPACITY, THREADS.

#include "prelude.h"

struct Job {
    const f32* parts;
    void* results;
    i64 count, terms, result_stride, term_stride;  // the strides are of `parts`
    u32 blocks, across;
    u8 dtype, is_max;
};

struct Params {
    Job jobs[CAPACITY];
};

KERNEL(combine, THREADS, 1) {
    u32 block = blockIdx.x, index = 0;
    while (block >= p.jobs[index].blocks) block -= p.jobs[index++].blocks;
    const Job& job = p.jobs[index];
    const i64 result = (i64)block * job.across + threadIdx.x % job.across, terms = result < job.count ? job.terms : 0;
    const u32 first = threadIdx.x / job.across, step = THREADS / job.across;
    const f32 identity = job.is_max ? -INFINITE : 0;
    await_earlier_kernels();

    constexpr int AT_ONCE = 8;
    LongSum sum;
    f32 max = identity;
    const f32* from = job.parts + result * job.result_stride + first * job.term_stride;
    for (i64 left = terms - first; left > 0; left -= AT_ONCE * step) {
        f32 parts[AT_ONCE], batch = 0;
        UNROLL for (u32 i = 0; i < AT_ONCE; i++, from += step * job.term_stride) parts[i] = i * step < left ? *from : identity;
        UNROLL for (f32 part : parts) batch += part, max = fmaxf(max, part);
        sum.add(batch);
    }

    __shared__ f32 shares[THREADS];
    f32 own = job.is_max ? max : sum.total;
    for (u32 half = THREADS / 2; half >= job.across; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) shares[threadIdx.x] = own;
        __syncthreads();
        if (threadIdx.x < half) own = job.is_max ? fmaxf(own, shares[threadIdx.x + half]) : own + shares[threadIdx.x + half];
    }
    if (first > 0 || result >= job.count) return;
    if (job.dtype == CODE_F32) write((f32*)job.results + result, own);
    else if (job.dtype == CODE_F16) write((f16*)job.results + result, own);
    else write((bf16*)job.results + result, own);
}
