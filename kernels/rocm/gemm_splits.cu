// Ends a product whose K was split: a thread adds up one element's parts, in order. Here `a` holds the parts,
// a row for each element of C, and `k` counts them.
//
// Host defines: C_T, THREADS.

#include "../simt/gemm.h"

KERNEL(add_splits, THREADS, 1) {
    const i64 element = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (element >= p.m * p.n) return;
    f32 sum = 0;
    UNROLL_BY(4) for (i64 split = 0; split < p.k; split++) sum += *p.a.at(element, split);
    C_T* c = p.c.at(element / p.n, element % p.n);
    write(c, alpha_of(p) * sum + (p.beta == 0 ? 0 : p.beta * read(c)));
}
