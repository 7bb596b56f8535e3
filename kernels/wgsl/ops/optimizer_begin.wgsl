// One thread advances a count of steps, and writes a row of coefficients.
//
// Imports: prelude, ops/optimizer_step
// Host: CLIPS, CORRECTS_MOMENTS, CORRECTS_STEP_SIZE, COUNTS, SKIPS_NON_FINITE
// Host: p.clip_eps, p.grad_sign, p.log_beta1, p.log_beta2, p.loss_scale, p.lr, p.max_grad_norm, p.seed
// Host: coefficients, grad_norm, loss_scale_factor, lr_factor, steps

// 1 − βᵗ, which for a small t·ln β is summed as a series, since exp would cancel.
fn correction(log_beta: f32, t: f32) -> f32 {
    let x = max(log_beta * t, -100.0);
    var series = 1.0;
    // Iterations: 9
    for (var n = 10.0; n > 1.0; n -= 1.0) { series = 1.0 + series * x / n; }
    return select(1.0 - exp(x), -x * series, x > -0.7);
}

// One more, within 1 to the greatest i64.
fn next_step(taken: vec2u) -> vec2u {
    if taken.y >= SIGN_BIT { return vec2(1u, 0u); }
    if all(taken == vec2(~0u, ~SIGN_BIT)) { return taken; }
    return vec2(taken.x + 1u, taken.y + u32(taken.x == ~0u));
}

fn begin(row: u32) {
    let norm = get_grad_norm(0u, 0u);
    let scale = p.loss_scale * select(1.0, get_loss_scale_factor(0u, 0u), HAS_LOSS_SCALE_FACTOR);
    var grad_factor = p.grad_sign / scale;
    if CLIPS {
        let excess = (norm / scale + p.clip_eps) / p.max_grad_norm;
        grad_factor /= select(excess, 1.0, excess <= 1.0);
    }
    let t = next_step(index_steps(0u));
    let time = f32(t.x) + f32(t.y) * 0x1p32f;
    let c1 = correction(p.log_beta1, time);
    let c2 = correction(p.log_beta2, time);
    let lr = p.lr * select(1.0, get_lr_factor(0u, 0u), HAS_LR_FACTOR);
    let skips = SKIPS_NON_FINITE && !is_finite(norm);

    set_coefficients(row, GRAD_FACTOR, grad_factor);
    set_coefficients(row, LEARNING_RATE, select(lr, lr * sqrt(c2) / c1, CORRECTS_STEP_SIZE));
    set_coefficients(row, M_FACTOR, select(1.0, 1.0 / c1, CORRECTS_MOMENTS));
    set_coefficients(row, V_FACTOR, select(1.0, 1.0 / c2, CORRECTS_MOMENTS));
    set_bits_coefficients(row, IS_SKIPPED, u32(skips));
    set_bits_coefficients(row, NOISE_KEY, extend_key(extend_key(extend_key(0u, p.seed.x), p.seed.y), t.x));
    if COUNTS && !skips {
        set_bits_steps(0u, 0u, t.x);
        set_bits_steps(0u, 1u, t.y);
    }
}
