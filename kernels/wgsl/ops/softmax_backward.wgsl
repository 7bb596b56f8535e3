// dx = y · (dy − Σ dy·y), or with LOG dy − exp(y) · Σ dy. Here `x` is the forward pass's y. Limited by memory
// bandwidth.
//
// Imports: ops/exponentials
// Host: HELD, LOG, dx, dy, x

fn run(workgroup: u32) {
    let row = enter_span(team_number(workgroup));
    var own = 0.0;
    // Iterations: p.span_len
    for (var stripe = span_start(); stripe < end_of_reading(row); stripe++) {
        let ys = fetch_stripe_x(row, start_of(row, stripe));
        let dys = fetch_stripe_dy(row, start_of(row, stripe));
        for (var k = 0u; k < HELD; k++) {
            own += dot(unpack_as_dy(dys[k]), select(unpack_as_x(ys[k]), vec4(1.0), LOG));
        }
    }
    let total = row_sum(row, 0u, own);

    // Iterations: p.span_len
    for (var left = end_of_writing(row); left > span_start(); left--) {
        let first = start_of(row, left - 1u);
        let ys = fetch_stripe_x(row, first);
        var held = fetch_stripe_dy(row, first);
        for (var k = 0u; k < HELD; k++) {
            let y = unpack_as_x(ys[k]);
            let upstream = unpack_as_dy(held[k]);
            let of_log = upstream - exp_below(y, 0.0, are_minus_infinity(y)) * total;
            held[k] = pack_as_dx(select(y * fenced(upstream - total), of_log, LOG));
        }
        put_stripe_dx(row, first, held);
    }
}
