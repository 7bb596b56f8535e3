// What Adam-like optimizers share: the table, the step's coefficients, the moments and rounding.
// Parameters and moments are of STATE_T, f32 or bf16.

struct Entry {
    STATE_T *param, *m, *v, *max_v;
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
    u32 skip, noise_key;
};

// The positions of kernary's BiasCorrection.
enum : u32 { CORRECT_MOMENTS, CORRECT_STEP_SIZE };

struct Params {
    Step* step;
    f32 *partials, *ratios;
    // On shards, LAMB is two calls. The first writes each tensor's sums of squares, and the second reads them.
    f32* shard_squares;
    const f32* whole_squares;
    i64* steps_taken;
    const f32 *grad_norm, *lr_factor, *loss_scale_factor;
    double log_beta1, log_beta2;
    f32 lr, loss_scale, max_grad_norm, clip_eps;
    f32 beta1, beta2, grad_share, square_share;
    f32 eps_inside, eps_outside, weight_decay, min_trust, max_trust;
    u32 bias_correction, adapts, skips_non_finite;
    u64 seed;
    u32 first_tensor, tensors;
    Entry table[CAPACITY];
};

// The hash of kernary's `rounding_noise`.
constexpr u32 GOLDEN = 0x9e3779b9u;

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE u32 extend_key(u32 key, u32 word) { return mix((key + GOLDEN) ^ word); }

KERNEL(begin_step, WAVE, 1) {
    await_earlier_kernels();
    if (threadIdx.x > 0) return;
    f32 norm = p.grad_norm ? *p.grad_norm : 0,
        scale = p.loss_scale * (p.loss_scale_factor ? *p.loss_scale_factor : 1);
    f32 excess = p.max_grad_norm == INFINITE ? 0 : (norm / scale + p.clip_eps) / p.max_grad_norm;
    Step step = {(MAXIMIZES ? -1 : 1) / scale / (excess <= 1 ? 1 : excess),
                 p.lr * (p.lr_factor ? *p.lr_factor : 1), 1, 1, p.skips_non_finite && !is_finite(norm)};
    i64 taken = *p.steps_taken, t = taken < 0 ? 1 : least(taken, 0x7ffffffffffffffell) + 1;
    double c1 = -expm1(t * p.log_beta1), c2 = -expm1(t * p.log_beta2);
    if (p.bias_correction == CORRECT_MOMENTS) step.m_factor = 1 / c1, step.v_factor = 1 / c2;
    if (p.bias_correction == CORRECT_STEP_SIZE) step.lr *= sqrt(c2) / c1;
    step.noise_key = extend_key(extend_key(extend_key(0, p.seed), p.seed >> 32), t);
    if (!step.skip && !p.shard_squares) *p.steps_taken = t;
    *p.step = step;
}

// The tensor that a block works on.
struct Tensor {
    const Entry& entry;
    int position;
    u32 chunk;

    static DEVICE Tensor of(const Params& p, u32 chunk) {
        int position = tensor_of(p.table, p.tensors, chunk);
        return {p.table[position], position, chunk};
    }
};

struct State {
    Vec<STATE_T, VEC> param, m, v, max_v;
};

template <class P> DEVICE State load_state(const Entry& entry, P piece) {
    State state = {piece.load(entry.param), piece.load(entry.m), piece.load(entry.v)};
    if (HAS_MAX_V) state.max_v = piece.load(entry.max_v);
    return state;
}

// In the order of their noise.
enum Role { PARAM, FIRST_MOMENT, SECOND_MOMENT, MAX_SECOND_MOMENT };

// Stores values of the state, and returns them as stored.
template <class P>
DEVICE Vec<STATE_T, VEC> store_state(const Params& p, const Step& step, Tensor tensor, P piece, Role role,
                                     const f32 (&values)[VEC]) {
    f32 kept[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        kept[i] = values[i];
        if (!STOCHASTIC) continue;
        u32 noise = mix(extend_key(step.noise_key, p.first_tensor + tensor.position) +
                        ((u32)piece.index + i) * GOLDEN);
        if (role >= SECOND_MOMENT) noise = mix(noise + GOLDEN);
        noise = role % 2 ? noise >> 16 : noise & 0xffff;
        if (is_finite(kept[i])) kept[i] = __uint_as_float((__float_as_uint(kept[i]) + noise) & 0xffff0000u);
    }
    const Entry& entry = tensor.entry;
    auto stored = Vec<STATE_T, VEC>::round(kept);
    piece.store(role == PARAM           ? entry.param
                : role == FIRST_MOMENT  ? entry.m
                : role == SECOND_MOMENT ? entry.v
                                        : entry.max_v,
                stored);
    if (role == PARAM && same_type<STATE_T, f32>) {
        if (entry.copy_type == CODE_F16) piece.store((f16*)entry.copy, values);
        if (entry.copy_type == CODE_BF16) piece.store((bf16*)entry.copy, values);
    }
    return stored;
}

// Forms the new moments of one chunk, and calls use(piece, old state, m, v).
template <class Use> DEVICE void update_moments(const Params& p, const Step& step, Tensor tensor, Use use) {
    with_type(tensor.entry.grad, tensor.entry.grad_type, [&](auto grads) {
        struct Loaded {
            State state;
            decltype(Piece<true>{}.load(grads)) grad;
        };
        auto load = [&](auto piece) { return Loaded{load_state(tensor.entry, piece), piece.load(grads)}; };
        each_piece<AHEAD>(tensor.entry, tensor.chunk, load, [&](auto piece, const Loaded& old) {
            f32 m[VEC], v[VEC];
            UNROLL for (int i = 0; i < VEC; i++) {
                f32 g = old.grad[i] * step.grad_factor;
                m[i] = p.beta1 * old.state.m[i] + p.grad_share * g;
                v[i] = p.beta2 * old.state.v[i] + p.square_share * g * g;
            }
            use(piece, old.state, m, v);
        });
    });
}

// Adam's direction, without the weight decay.
DEVICE f32 direction(const Params& p, const Step& step, f32 m, f32 v) {
    f32 denominator = fast_sqrt(v * step.v_factor + p.eps_inside) + p.eps_outside;
    return denominator == 0 ? 0 : fast_divide(m * step.m_factor, denominator);
}
