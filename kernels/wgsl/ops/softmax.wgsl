// Softmax, or with LOG its logarithm. Limited by memory bandwidth.
//
// Imports: ops/exponentials
// Host: HELD, LOG, x, y

fn run(workgroup: u32) {
    let row = enter_span(team_number(workgroup));
    var e = Exponentials(-F32_MAX, 0.0);
    // Iterations: p.span_len
    for (var stripe = span_start(); stripe < end_of_reading(row); stripe++) {
        let first = start_of(row, stripe);
        let held = fetch_stripe_x(row, first);
        for (var k = 0u; k < HELD; k++) {
            let z = unpack_as_x(held[k]);
            e = with_quad(e, z, are_minus_infinity(z) | !in_row(column_of(first, k), x.width));
        }
    }
    e = of_row(row, e);
    let is_all_masked = e.sum == 0.0;
    let factor = select(1.0 / e.sum, log(e.sum), LOG);

    // Iterations: p.span_len
    for (var left = end_of_writing(row); left > span_start(); left--) {
        let first = start_of(row, left - 1u);
        var held = fetch_stripe_x(row, first);
        for (var k = 0u; k < HELD; k++) {
            let z = unpack_as_x(held[k]);
            let is_masked = are_minus_infinity(z);
            var result = exp_below(z, e.top, is_masked) * factor;
            if LOG { result = select(fenced(z - e.top) - factor, z, is_masked & vec4(is_finite(factor))); }
            held[k] = pack_as_y(select(result, vec4(from_bits(NAN_BITS)), is_all_masked));
        }
        put_stripe_y(row, first, held);
    }
}
