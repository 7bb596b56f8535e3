// Softmax, or with LOG its logarithm. Limited by memory bandwidth.

fn run(workgroup: u32) {
    let row = team_number(workgroup);
    var e = Exponentials(-F32_MAX, 0.0);
    for (var base = 0u; base < x.width + lead_of(row); base += SWEEP) {
        let quads = sweep(row, base);
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            let exists = in_row(column_of(row, base, turn), x.width);
            e = with_quad(e, quads[turn], are_minus_infinity(quads[turn]) | !exists);
        }
    }
    e = of_team(e);
    let is_all_masked = e.sum == 0.0;
    let factor = select(1.0 / e.sum, log(e.sum), LOG);

    for (var base = 0u; base < x.width + lead_of(row); base += SWEEP) {
        let quads = sweep(row, base);
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            let z = quads[turn];
            let is_masked = are_minus_infinity(z);
            var result = exp_below(z, e.top, is_masked) * factor;
            if LOG { result = select((z - e.top) - factor, z, is_masked & vec4(is_finite(factor))); }
            store_y(row, column_of(row, base, turn), select(result, vec4(from_bits(NAN_BITS)), is_all_masked));
        }
    }
}
