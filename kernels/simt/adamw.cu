// AdamW in one pass: 28 bytes a parameter in f32. Limited by memory bandwidth.
//
// Host defines: BLOCKS, HAS_MAX_V.

#include "optimizer.h"

KERNEL(adamw, THREADS, BLOCKS) {
    const Tensor tensor = Tensor::of(p, blockIdx.x);
    await_earlier_kernels();
    const Step step = tensor.step(p);
    if (step.skip) return;
    update_moments(
        p, step, tensor, [&](auto piece, const State& old, const f32(&m)[VEC], const f32(&v)[VEC]) {
            f32 param[VEC], max_v[VEC];
            UNROLL for (int i = 0; i < VEC; i++) {
                // A NaN on either side stays, as in PyTorch.
                max_v[i] = !HAS_MAX_V || v[i] > old.max_v[i] || v[i] != v[i] ? v[i] : old.max_v[i];
                param[i] = old.param[i] -
                           step.lr * (p.weight_decay * old.param[i] + direction(p, step, m[i], max_v[i]));
            }
            store_state(p, step, tensor, piece, PARAM, param);
            store_state(p, step, tensor, piece, FIRST_MOMENT, m);
            store_state(p, step, tensor, piece, SECOND_MOMENT, v);
            if (HAS_MAX_V) store_state(p, step, tensor, piece, MAX_SECOND_MOMENT, max_v);
        });
}
