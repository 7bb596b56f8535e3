// LAMB in two passes: the moments and each chunk's sums of squares, then the update, which forms u again rather
// than store it. That is 40 bytes a parameter. Limited by memory bandwidth.
//
// Host defines: BLOCKS.

#include "lamb.h"

KERNEL(lamb_moments, THREADS, BLOCKS) {
    const Tensor tensor = Tensor::of(p, blockIdx.x);
    await_earlier_kernels();
    const Step step = tensor.step(p);
    if (step.skip) return;
    Reducer<THREADS> reducer;
    f32 squares[2];
    advance_moments(p, step, tensor, reducer, squares, [](auto, const f32(&)[VEC]) {});
    if (threadIdx.x == 0) write(p.partials + 2ll * blockIdx.x, squares);
}

// One block for each tensor. On shards it ends the first call with the sums, and starts the second from them.
KERNEL(lamb_ratios, THREADS, 1) {
    await_earlier_kernels();
    if (is_skipped(p)) return;
    const Entry& tensor = p.table[blockIdx.x];
    const int chunks = p.whole_squares ? 0 : chunks_of(tensor);
    LongSum params, updates;
    UNROLL_BY(16) for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
        auto squares = Vec<f32, 2>::load(p.partials + 2ll * (tensor.first_chunk + chunk));
        params.add(squares[0]);
        updates.add(squares[1]);
    }
    f32 squares[2] = {params.total, updates.total};
    Reducer<THREADS>().sum(squares);
    UNROLL for (int i = 0; i < 2; i++) {
        const i64 at = 2ll * (p.first_tensor + blockIdx.x) + i;
        if (p.whole_squares) squares[i] = p.whole_squares[at];
        if (p.shard_squares && threadIdx.x == 0) p.shard_squares[at] = squares[i];
    }
    if (!p.shard_squares && threadIdx.x == 0) p.ratios[blockIdx.x] = trust_ratio(p, squares);
}

// Runs backwards through the chunks, to start with those that the first pass left in L2.
KERNEL(lamb_update, THREADS, BLOCKS) {
    const Tensor tensor = Tensor::of(p, gridDim.x - 1 - blockIdx.x);
    await_earlier_kernels();
    const Step step = tensor.step(p);
    if (step.skip) return;
    update_from_moments(p, step, tensor, step.lr * p.ratios[tensor.position]);
}
