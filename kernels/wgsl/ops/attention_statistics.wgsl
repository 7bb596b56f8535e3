// For each query of a backward pass: the keys that it sees, its `lse` in base 2, and `y · dy`. A thread takes a query.
//
// Imports: ops/attention_rows
// Host: QUADS, THREADS, p.group, p.queries, p.rows, p.strides, dy, lse, statistics, y

fn run(workgroup: u32) {
    let number = workgroup * THREADS + thread;
    if number >= p.rows { return; }
    let unit = number / (p.group * p.queries);
    let row = number % (p.group * p.queries);
    y.start += start_of_query(p.strides[0], unit, row);
    dy.start += start_of_query(p.strides[1], unit, row);
    var sums = ZEROS;
    // Iterations: QUADS
    for (var quad = 0u; quad < QUADS; quad++) {
        sums += load_y(0u, 4u * quad) * load_dy(0u, 4u * quad);
    }
    let given = get_lse(0u, start_of_query(p.strides[2], unit, row));
    let own = vec2(select(given * LOG2_E, F32_MAX, are_minus_infinity(vec4(given)).x), sum_of(sums));
    put_statistics(number, 0u, vec4(visible(unit, row), bitcast<vec2u>(own)));
}
