// y = x̂ · gain + bias, where x is first added to a residual if there is one. Limited by memory bandwidth.

fn hold(row: u32, stripe: u32) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        let column = column_of(stripe, k);
        xs[k] = load_x(row, column);
        if HAS_RESIDUAL { xs[k] = round_as_x(load_residual(row, column) + p.branch_scale * xs[k]); }
    }
}

fn run(workgroup: u32) {
    let row = team_number(workgroup);
    if FITS { hold(row, 0u); }
    let mean = mean_of(row);

    var squares = 0.0;
    for (var stripe = 0u; stripe < stripes(); stripe++) {
        revisit(row, stripe);
        for (var k = 0u; k < HELD; k++) { // unrolled
            let c = centered(xs[k], column_of(stripe, k), mean);
            squares += dot(c, c);
        }
    }
    let rho = inverseSqrt(team_sum(squares) / f32(x.width) + p.eps);

    for (var stripe = 0u; stripe < stripes(); stripe++) {
        revisit(row, stripe);
        for (var k = 0u; k < HELD; k++) { // unrolled
            let column = column_of(stripe, k);
            var result = after_casting((xs[k] - mean) * rho) * gain(column);
            if HAS_BIAS { result += load_bias(0u, column); }
            store_sum(row, column, xs[k]);
            store_y(row, column, result);
        }
    }
}
