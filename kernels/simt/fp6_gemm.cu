// The plain FP6 product. The tokens of one tile of rows are in neighbouring blocks.
//
// Host defines: THREADS, TOKENS.

#include "fp6_plain.h"

KERNEL(fp6_gemm, THREADS, 1) {
    await_earlier_kernels();
    const i64 batches = (p.m + TOKENS - 1) / TOKENS;
    multiply_plainly(p, blockIdx.x % batches * TOKENS, blockIdx.x / batches, [&](int) -> const Params& { return p; });
}
