// y = x̂ · gain + bias, where x is first added to a residual. Limited by memory bandwidth.
//
// Imports: ops/norm_row
// Host: EARLY_AFFINE, FITS, HELD, p.branch_scale, p.eps, bias, residual, sum, weight, x, y

fn hold(row: u32, first: u32) {
    let inputs = fetch_stripe_x(row, first);
    let residuals = fetch_stripe_residual(row, first);
    for (var k = 0u; k < HELD; k++) {
        xs[k] = round_as_x(unpack_as_residual(residuals[k]) + p.branch_scale * unpack_as_x(inputs[k]));
    }
}

fn run(workgroup: u32) {
    let row = enter_span(team_number(workgroup));
    if FITS { hold(row, 0u); }
    var weights: Held;
    var biases: Held;
    if EARLY_AFFINE {
        weights = fetch_stripe_weight(0u, 0u);
        biases = fetch_stripe_bias(0u, 0u);
    }
    let mean = mean_of(row);

    var squares = 0.0;
    // Iterations: div_ceil(p.span_len, STRIPE)
    for (var first = span_start(); first < row_end(1u); first += STRIPE) {
        revisit(row, first);
        for (var k = 0u; k < HELD; k++) {
            let c = centered(xs[k], column_of(first, k), mean);
            squares += dot(c, c);
        }
    }
    let rho = inverseSqrt(row_sum(row, 1u, squares) / f32(x.width) + p.eps);

    // Iterations: div_ceil(p.span_len, STRIPE)
    for (var first = span_start(); first < row_end(LAST_STAGE); first += STRIPE) {
        if !EARLY_AFFINE { weights = fetch_stripe_weight(0u, first); }
        revisit(row, first);
        var results: Held;
        for (var k = 0u; k < HELD; k++) {
            results[k] = pack_as_sum(xs[k]);
            xs[k] = after_casting(fenced(xs[k] - mean) * rho) * gain_of(weights[k]);
        }
        put_stripe_sum(row, first, results);
        if !EARLY_AFFINE { biases = fetch_stripe_bias(0u, first); }
        for (var k = 0u; k < HELD; k++) {
            if HAS_BIAS { xs[k] += unpack_as_bias(biases[k]); }
            results[k] = pack_as_y(xs[k]);
        }
        put_stripe_y(row, first, results);
    }
}
