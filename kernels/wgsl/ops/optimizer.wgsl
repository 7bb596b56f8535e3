// What Adam-like optimizers share: the moments, the direction and rounding.
//
// Imports: list, ops/optimizer_step
// Host: COUNTS_TENSORS, STOCHASTIC, SYNCS_COPIES
// Host: p.beta1, p.beta2, p.eps_inside, p.eps_outside, p.grad_share, p.square_share, p.weight_decay
// Host: coefficients, copies, grads, m, params, v

struct Step {
    grad_factor: f32,
    lr: f32,
    m_factor: f32,
    v_factor: f32,
    // The noise of a quad follows from this and its column.
    noise_key: u32,
}

fn step_of(chunk: Chunk) -> Step {
    let row = select(0u, 1u + chunk.tensor, COUNTS_TENSORS);
    let key = extend_key(bits_coefficients(row, NOISE_KEY), chunk.tensor) + chunk.segment_start * GOLDEN;
    return Step(get_coefficients(row, GRAD_FACTOR), get_coefficients(row, LEARNING_RATE),
        get_coefficients(row, M_FACTOR), get_coefficients(row, V_FACTOR), key);
}

// The parameters, which take over the elements of a synced copy that are no longer their rounding. Those are stored at
// once, so that LAMB's second pass need not read the copy again.
fn synced_params(column: u32) -> vec4f {
    let master = load_params(0u, column);
    if !SYNCS_COPIES || !HAS_COPIES { return master; }
    let copy = load_copies(0u, column);
    let rounded = round_as_copies(master);
    let is_zero = (magnitude_bits(copy) | magnitude_bits(rounded)) == vec4(0u);
    let agrees = is_zero | (bitcast<vec4u>(copy) == bitcast<vec4u>(rounded));
    let synced = select(copy, master, agrees);
    if !all(agrees) { store_params(0u, column, synced); }
    return synced;
}

struct Moments {
    m: vec4f,
    v: vec4f,
}

fn new_moments(now: Step, column: u32) -> Moments {
    let g = load_grads(0u, column) * now.grad_factor;
    let first = p.beta1 * load_m(0u, column) + p.grad_share * g;
    return Moments(first, p.beta2 * load_v(0u, column) + p.square_share * g * g);
}

// Adam's direction plus the weight decay.
fn update_of(now: Step, param: vec4f, moments: Moments) -> vec4f {
    let denominator = sqrt(moments.v * now.v_factor + p.eps_inside) + p.eps_outside;
    return select(moments.m * now.m_factor / denominator, ZEROS, denominator == ZEROS) + p.weight_decay * param;
}

// In the order of their noise.
const PARAM = 0u;
const FIRST_MOMENT = 1u;
const SECOND_MOMENT = 2u;
const MAX_SECOND_MOMENT = 3u;

// Values of the state as they will be stored.
fn as_stored(now: Step, column: u32, role: u32, values: vec4f) -> vec4f {
    if !STOCHASTIC { return round_as_params(values); }
    var noise = scramble(now.noise_key + (column + LANES) * GOLDEN);
    if role >= SECOND_MOMENT { noise = scramble(noise + GOLDEN); }
    noise = (noise >> vec4(role % 2u * 16u)) & vec4(0xffffu);
    let cut = bitcast<vec4f>((bitcast<vec4u>(values) + noise) & vec4(0xffff0000u));
    return select(values, cut, magnitude_bits(values) < vec4(INFINITY_BITS));
}

fn store_new_params(now: Step, column: u32, values: vec4f) {
    store_params(0u, column, as_stored(now, column, PARAM, values));
    store_copies(0u, column, values);
}

fn store_moments(now: Step, column: u32, exact: Moments) -> Moments {
    let stored = Moments(as_stored(now, column, FIRST_MOMENT, exact.m), as_stored(now, column, SECOND_MOMENT, exact.v));
    store_m(0u, column, stored.m);
    store_v(0u, column, stored.v);
    return stored;
}
