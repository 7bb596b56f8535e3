// Gated activations, y = f(gate) · up, or their gradients. Limited by memory bandwidth.

struct Activation {
    value: vec4f,
    slope: vec4f,
}

// a·σ(z) and its slope, given z and a·z′. σ and 1 − σ both come from exp(−|z|), which cannot overflow.
fn times_sigmoid(a: vec4f, z: vec4f, a_dz: vec4f) -> Activation {
    let e = exp(-min(abs(z), vec4(200.0)));
    let large = 1.0 / (1.0 + e);
    let small = e * large;
    let sigmoid = select(small, large, z >= ZEROS);
    return Activation(a * sigmoid, sigmoid * (1.0 + select(large, small, z >= ZEROS) * a_dz));
}

// (1 + tanh u) / 2 is σ(2u). Beyond ±100 it is 0 or 1, and the clamp keeps the cube finite. It also
// drops a NaN, which the slope must keep.
fn gelu_tanh(a: vec4f) -> Activation {
    const LINEAR = 1.5957691216;
    const CUBIC = LINEAR * 0.044715;
    let c = clamp(a, vec4(-100.0), vec4(100.0));
    let f = times_sigmoid(a, c * (LINEAR + CUBIC * c * c), c * (LINEAR + 3.0 * CUBIC * c * c));
    return Activation(f.value, select(f.slope, a, are_nans(a)));
}

// Φ(−|a|) = exp(−a²/2) · t · P(t) for t = 1 / (1 + 0.3·|a|), with the fit of kernels/simt/gated.cu.
fn gelu(a: vec4f) -> Activation {
    const P = array(0.00500029512, 0.0129189212, -0.113439374, 0.16003181, -0.0242543183, 0.117099732, 0.102580175,
        0.120415583, 0.11964722);
    let size = min(abs(a), vec4(100.0));
    let t = 1.0 / (1.0 + 0.3 * size);
    var polynomial = ZEROS;
    for (var i = 0u; i < 9u; i++) { // unrolled
        polynomial = polynomial * t + P[i];
    }
    let bell = exp2(size * size * -0.72134752);
    let tail = bell * t * polynomial;
    let below = select(1.0 - tail, tail, a < ZEROS);
    return Activation(a * below, below + a * bell * 0.39894228);
}

fn activation(a: vec4f) -> Activation {
    if !IS_GELU { return times_sigmoid(a, a, a); }
    if IS_TANH { return gelu_tanh(a); }
    return gelu(a);
}

fn run(workgroup: u32) {
    var gates: array<vec4u, TURNS>;
    var ups: array<vec4u, TURNS>;
    var dys: array<vec4u, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let at = place_of(workgroup, turn);
        gates[turn] = fetch_gate(at.row, at.column);
        ups[turn] = fetch_up(at.row, at.column);
        dys[turn] = fetch_dy(at.row, at.column);
    }
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let at = place_of(workgroup, turn);
        let f = activation(unpack_as_gate(gates[turn]));
        let multiplier = unpack_as_up(ups[turn]);
        let upstream = unpack_as_dy(dys[turn]);
        store_y(at.row, at.column, round_as_y(f.value) * multiplier);
        store_dgate(at.row, at.column, upstream * fenced(multiplier * f.slope));
        store_dup(at.row, at.column, upstream * f.value);
    }
}
