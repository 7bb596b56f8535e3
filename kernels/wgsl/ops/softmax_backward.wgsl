// dx = y · (dy − Σ dy·y), or with LOG dy − exp(y) · Σ dy. Here `x` is the forward pass's y. Limited by memory
// bandwidth.

fn run(workgroup: u32) {
    let row = team_number(workgroup);
    var own = 0.0;
    for (var base = 0u; base < x.width + lead_of(row); base += SWEEP) {
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            let column = column_of(row, base, turn);
            own += dot(load_dy(row, column), select(load_x(row, column), vec4(1.0), LOG));
        }
    }
    let total = team_sum(own);

    for (var base = 0u; base < x.width + lead_of(row); base += SWEEP) {
        let ys = sweep(row, base);
        for (var turn = 0u; turn < TURNS; turn++) { // unrolled
            let column = column_of(row, base, turn);
            let y = ys[turn];
            let upstream = load_dy(row, column);
            let of_log = upstream - exp_below(y, 0.0, are_minus_infinity(y)) * total;
            store_dx(row, column, select(y * (upstream - total), of_log, LOG));
        }
    }
}
