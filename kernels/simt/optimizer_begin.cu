// Each thread advances one count of steps, and writes the Step that goes with it.
//
// Host defines: CAPACITY, THREADS.

#include "optimizer_step.h"

// The positions of kernary's BiasCorrection.
enum : u32 { CORRECT_MOMENTS, CORRECT_STEP_SIZE };

struct Params {
    Step* steps;
    const f32 *grad_norm, *lr_factor, *loss_scale_factor;
    double log_beta1, log_beta2;
    u64 seed;
    f32 lr, loss_scale, max_grad_norm, clip_eps, grad_sign;
    u32 bias_correction, skips_non_finite, advances;
    i64* counts[CAPACITY];
};

KERNEL(begin_step, THREADS, 1) {
    await_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= CAPACITY || !p.counts[index]) return;
    f32 norm = p.grad_norm ? *p.grad_norm : 0,
        scale = p.loss_scale * (p.loss_scale_factor ? *p.loss_scale_factor : 1);
    f32 excess = p.max_grad_norm == INFINITE ? 0 : (norm / scale + p.clip_eps) / p.max_grad_norm;
    Step step = {p.grad_sign / scale / (excess <= 1 ? 1 : excess), p.lr * (p.lr_factor ? *p.lr_factor : 1), 1, 1,
                 p.skips_non_finite && !is_finite(norm)};
    i64 taken = *p.counts[index], t = taken < 0 ? 1 : least(taken, 0x7ffffffffffffffell) + 1;
    double c1 = -expm1(t * p.log_beta1), c2 = -expm1(t * p.log_beta2);
    if (p.bias_correction == CORRECT_MOMENTS) step.m_factor = 1 / c1, step.v_factor = 1 / c2;
    if (p.bias_correction == CORRECT_STEP_SIZE) step.lr *= sqrt(c2) / c1;
    step.noise_key = extend_key(extend_key(extend_key(0, p.seed), p.seed >> 32), t);
    if (!step.skip && p.advances) *p.counts[index] = t;
    p.steps[index] = step;
}
