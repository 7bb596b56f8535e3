// LAMB needs a tensor's norms before it can change any element, so it takes two passes: the moments and each
// chunk's sums of squares, then the update, which forms u again rather than store it. That is 40 bytes a
// parameter. Limited by memory bandwidth.

DEVICE f32 update_of(const Params& p, const Step& step, f32 param, f32 m, f32 v) {
    return direction(p, step, m, v) + p.weight_decay * param;
}

KERNEL(lamb_moments, THREADS, BLOCKS) {
    const Tensor tensor = Tensor::of(p, blockIdx.x);
    await_earlier_kernels();
    const Step step = *p.step;
    if (step.skip) return;
    f32 squares[2] = {};
    update_moments(p, step, tensor,
                   [&](auto piece, const State& old, const f32(&new_m)[VEC], const f32(&new_v)[VEC]) {
                       auto param = old.param, m = store_state(p, step, tensor, piece, FIRST_MOMENT, new_m);
                       auto v = store_state(p, step, tensor, piece, SECOND_MOMENT, new_v);
                       UNROLL for (int i = 0; i < VEC; i++) {
                           f32 u = piece.has(i) ? update_of(p, step, param[i], m[i], v[i]) : 0;
                           squares[0] += param[i] * param[i];
                           squares[1] += u * u;
                       }
                   });
    Reducer<THREADS>().sum(squares);
    if (threadIdx.x == 0) write(p.partials + 2ll * blockIdx.x, squares);
}

// One block for each tensor. On shards it ends the first call with the sums, and starts the second from them.
KERNEL(lamb_ratios, THREADS, 1) {
    await_earlier_kernels();
    if (p.step->skip) return;
    const Entry& tensor = p.table[blockIdx.x];
    const int chunks = p.whole_squares ? 0 : (tensor.count + CHUNK - 1) / CHUNK;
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
    if (p.shard_squares) return;
    f32 ratio = sqrtf(squares[0]) / sqrtf(squares[1]);
    ratio = ratio < p.min_trust ? p.min_trust : ratio > p.max_trust ? p.max_trust : ratio;
    if (threadIdx.x == 0) p.ratios[blockIdx.x] = !p.adapts || squares[0] == 0 || squares[1] == 0 ? 1 : ratio;
}

// Runs backwards through the chunks, to start with those that the first pass left in L2.
KERNEL(lamb_update, THREADS, BLOCKS) {
    const Tensor tensor = Tensor::of(p, gridDim.x - 1 - blockIdx.x);
    await_earlier_kernels();
    const Step step = *p.step;
    if (step.skip) return;
    const f32 size = step.lr * p.ratios[tensor.position];
    auto load = [&](auto piece) { return load_state(tensor.entry, piece); };
    each_piece<AHEAD>(tensor.entry, tensor.chunk, load, [&](auto piece, const State& state) {
        f32 param[VEC];
        UNROLL for (int i = 0; i < VEC; i++)
            param[i] = state.param[i] - size * update_of(p, step, state.param[i], state.m[i], state.v[i]);
        store_state(p, step, tensor, piece, PARAM, param);
    });
}
