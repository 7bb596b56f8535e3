// Adds up the rows of the parts of dweight and of dbias, in a fixed order.

fn run(workgroup: u32) {
    let column = own_column(workgroup);
    var weight_sum = ZEROS;
    var bias_sum = ZEROS;
    for (var row = own_share(); row < max(dweight_parts.rows, dbias_parts.rows); row += TURNS * SHARES) {
        var of_weight: array<vec4f, TURNS>;
        var of_bias: array<vec4f, TURNS>;
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            of_weight[turn] = load_dweight_parts(row + turn * SHARES, column);
            of_bias[turn] = load_dbias_parts(row + turn * SHARES, column);
        }
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            weight_sum += of_weight[turn];
            bias_sum += of_bias[turn];
        }
    }
    if HAS_DWEIGHT { weight_sum = sum_shares(weight_sum); }
    if HAS_DBIAS { bias_sum = sum_shares(bias_sum); }
    if own_share() == 0u {
        store_dweight(0u, column, weight_sum);
        store_dbias(0u, column, bias_sum);
    }
}
