// The end of a pass of attention: joining a row's splits and writing it.
//
// Imports: ops/attention_rows
// Host: IS_FORWARD, OWNS_KEYS, p.strides, lse, result, sinks

// A quad of a row's sums. In the forward pass, `total` is that of their weights, which are relative to `top`.
struct Sums {
    quad: vec4f,
    top: f32,
    total: f32,
}

fn sums_of_sink(unit: u32, row: u32) -> Sums {
    var top = HIDDEN;
    if HAS_SINKS { top = get_sinks(head_of(unit, row), 0u) * LOG2_E; }
    if are_minus_infinity(vec4(top)).x { top = HIDDEN; }
    return Sums(ZEROS, top, select(1.0, 0.0, top == HIDDEN));
}

fn joined(a: Sums, b: Sums) -> Sums {
    if !IS_FORWARD { return Sums(a.quad + b.quad, a.top, a.total); }
    if b.top == HIDDEN && !are_nans(vec4(b.total)).x { return a; }
    let top = max(a.top, b.top);
    let decays = exp2(vec2(fenced_scalar(a.top - top), fenced_scalar(b.top - top)));
    let factors = vec2(select(decays.x, 0.0, a.top == HIDDEN), decays.y);
    return Sums(a.quad * factors.x + b.quad * factors.y, top, a.total * factors.x + b.total * factors.y);
}

// The strides of `result` and `lse` follow those of the four operands.
fn write_quad(unit: u32, row: u32, quad: u32, sums: Sums) {
    let is_empty = to_bits(vec4(sums.total)).x == 0u;
    var values = sums.quad;
    if IS_FORWARD && !is_empty { values /= sums.total; }
    let origin = result.start;
    result.start += select(start_of_query(p.strides[4], unit, row), start_of_key(p.strides[4], unit, row), OWNS_KEYS);
    store_result(0u, quad * 4u, values);
    result.start = origin;
    if HAS_LSE && quad == 0u {
        set_lse(0u, start_of_query(p.strides[5], unit, row),
            select(sums.top / LOG2_E + log(sums.total), minus_infinity(), is_empty));
    }
}
