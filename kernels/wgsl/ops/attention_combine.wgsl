// Joins the splits of a pass of attention. A thread takes a quad of a row.
//
// Imports: ops/attention_rows
// Host: IS_FORWARD, OWNS_KEYS, QUADS, THREADS, p.group, p.keys, p.queries, p.rows, p.splits, p.strides, lse, partials
// Host: result, sinks

fn run(workgroup: u32) {
    let item = workgroup * THREADS + thread;
    let count = select(p.group * p.queries, p.keys, OWNS_KEYS);
    let number = item / QUADS;
    if number >= p.rows { return; }
    let unit = number / count;
    let row = number % count;
    var top = HIDDEN;
    if HAS_SINKS { top = get_sinks(head_of(unit, row), 0u) * LOG2_E; }
    if are_minus_infinity(vec4(top)).x { top = HIDDEN; }
    var total = select(1.0, 0.0, top == HIDDEN);
    var sum = ZEROS;
    for (var split = 0u; split < p.splits; split++) {
        let part = load_partials(number * p.splits + split, item % QUADS * 4u);
        let softmax = load_partials(number * p.splits + split, 4u * QUADS);
        if !IS_FORWARD {
            sum += part;
        } else if softmax.x != HIDDEN || are_nans(softmax).y {
            let next = max(top, softmax.x);
            let decays = exp2(vec2(fenced_scalar(top - next), fenced_scalar(softmax.x - next)));
            let factors = vec2(select(decays.x, 0.0, top == HIDDEN), decays.y);
            sum = sum * factors.x + part * factors.y;
            total = total * factors.x + softmax.y * factors.y;
            top = next;
        }
    }
    let is_empty = to_bits(vec4(total)).x == 0u;
    if IS_FORWARD && !is_empty { sum /= total; }
    result.start += select(start_of_query(p.strides[0], unit, row), start_of_key(p.strides[0], unit, row), OWNS_KEYS);
    store_result(0u, item % QUADS * 4u, sum);
    if HAS_LSE && item % QUADS == 0u {
        set_lse(0u, start_of_query(p.strides[1], unit, row),
            select(top / LOG2_E + log(total), minus_infinity(), is_empty));
    }
}
