// What Adam-like optimizers share: the table, the step's coefficients and the moments.

struct Entry {
    f32 *param, *m, *v;
    const void* grad;
    void* copy;
    i64 count;
    u32 first_chunk;
    u8 grad_type, copy_type;
    u16 is_aligned;
};

// What depends on values that live on the device. begin_step writes it for the other kernels.
struct Step {
    f32 grad_factor, lr, m_factor, v_factor;
    u32 skip;
};

// The positions of kernary's BiasCorrection.
enum : u32 { CORRECT_MOMENTS, CORRECT_STEP_SIZE };

struct Params {
    Step* step;
    f32 *partials, *ratios;
    i64* steps_taken;
    const f32 *grad_norm, *lr_factor, *loss_scale_factor;
    double log_beta1, log_beta2;
    f32 lr, loss_scale, max_grad_norm, clip_eps;
    f32 beta1, beta2, grad_share, square_share;
    f32 eps_inside, eps_outside, weight_decay, min_trust, max_trust;
    u32 bias_correction, adapts, skips_non_finite;
    i64 tensors;
    Entry table[CAPACITY];
};

KERNEL(begin_step, WAVE, 1) {
    await_earlier_kernels();
    if (threadIdx.x > 0) return;
    f32 norm = p.grad_norm ? *p.grad_norm : 0, scale = p.loss_scale * (p.loss_scale_factor ? *p.loss_scale_factor : 1);
    f32 excess = p.max_grad_norm == INFINITE ? 0 : (norm / scale + p.clip_eps) / p.max_grad_norm;
    Step step = {1 / scale / (excess <= 1 ? 1 : excess), p.lr * (p.lr_factor ? *p.lr_factor : 1), 1, 1,
                 p.skips_non_finite && !is_finite(norm)};
    i64 taken = *p.steps_taken, t = taken < 0 ? 1 : least(taken, 0x7ffffffffffffffell) + 1;
    double c1 = -expm1(t * p.log_beta1), c2 = -expm1(t * p.log_beta2);
    if (p.bias_correction == CORRECT_MOMENTS) step.m_factor = 1 / c1, step.v_factor = 1 / c2;
    if (p.bias_correction == CORRECT_STEP_SIZE) step.lr *= sqrt(c2) / c1;
    if (!step.skip) *p.steps_taken = t;
    *p.step = step;
}

struct State { Vec<f32, VEC> param, m, v; };

template <class P> DEVICE State load_state(const Entry& tensor, P piece) {
    return {piece.load(tensor.param), piece.load(tensor.m), piece.load(tensor.v)};
}

// Updates the moments of one chunk, and calls use(piece, param, m, v) with the new ones.
template <class Use> DEVICE void update_moments(const Params& p, const Step& step, const Entry& tensor, u32 chunk, Use use) {
    with_type(tensor.grad, tensor.grad_type, [&](auto grads) {
        struct Loaded {
            State state;
            decltype(Piece<true>{}.load(grads)) grad;
        };
        auto load = [&](auto piece) { return Loaded{load_state(tensor, piece), piece.load(grads)}; };
        each_piece<AHEAD>(tensor, chunk, load, [&](auto piece, const Loaded& old) {
            f32 m[VEC], v[VEC];
            UNROLL for (int i = 0; i < VEC; i++) {
                f32 g = old.grad[i] * step.grad_factor;
                m[i] = p.beta1 * old.state.m[i] + p.grad_share * g;
                v[i] = p.beta2 * old.state.v[i] + p.square_share * g * g;
            }
            use(piece, old.state.param, m, v);
        });
    });
}

// Adam's direction, without the weight decay.
DEVICE f32 direction(const Params& p, const Step& step, f32 m, f32 v) {
    f32 denominator = sqrtf(v * step.v_factor + p.eps_inside) + p.eps_outside;
    return denominator == 0 ? 0 : m * step.m_factor / denominator;
}

template <class P> DEVICE void store_param(const Entry& tensor, P piece, const f32 (&param)[VEC]) {
    piece.store(tensor.param, param);
    if (tensor.copy_type == CODE_F16) piece.store((f16*)tensor.copy, param);
    if (tensor.copy_type == CODE_BF16) piece.store((bf16*)tensor.copy, param);
}
