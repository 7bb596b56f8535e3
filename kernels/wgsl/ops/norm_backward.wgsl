// dx = ρ · (a − mean(a) − x̂ · mean(a·x̂)) + dsum, for a = dy · gain. A fixed number of workgroups walk the rows,
// and each leaves its own part of the sums for dweight and dbias, or ADDS to the part that an earlier dispatch left.
// Where a row FITS, the next one is on its way from memory while this one is worked on. Limited by memory bandwidth.
//
// Imports: team/columns, ops/norm_row
// Host: ADDS, CENTERED, FITS, HELD, TEAM
// Host: p.branch_scale, p.eps, p.walkers
// Host: dbias_parts, dbranch, dsum, dweight_parts, dx, dy, weight, x

var<private> fetched_xs: Held;
var<private> fetched_dys: Held;
var<private> weights: Held;
var<private> dys: array<vec4f, HELD>;
// The team's parts, while they fit registers.
var<private> dweights: array<vec4f, HELD>;
var<private> dbiases: array<vec4f, HELD>;

fn fetch_operands(row: u32, first: u32) {
    fetched_xs = fetch_stripe_x(row, first);
    fetched_dys = fetch_stripe_dy(row, first);
}

fn unpack_operands() {
    for (var k = 0u; k < HELD; k++) {
        xs[k] = unpack_as_x(fetched_xs[k]);
        dys[k] = unpack_as_dy(fetched_dys[k]);
    }
}

fn hold(row: u32, first: u32) {
    fetch_operands(row, first);
    weights = fetch_stripe_weight(0u, first);
    unpack_operands();
}

fn load_parts(workgroup: u32, first: u32, are_new: bool) {
    for (var k = 0u; k < HELD; k++) {
        dweights[k] = select(load_dweight_parts(workgroup, column_of(first, k)), ZEROS, are_new);
        dbiases[k] = select(load_dbias_parts(workgroup, column_of(first, k)), ZEROS, are_new);
    }
}

fn store_parts(workgroup: u32, first: u32) {
    for (var k = 0u; k < HELD; k++) {
        if HAS_DWEIGHT_PARTS { dweights[k] = reduce_shares(dweights[k], false); }
        if HAS_DBIAS_PARTS { dbiases[k] = reduce_shares(dbiases[k], false); }
        if own_share() == 0u {
            store_dweight_parts(workgroup, column_of(first, k), dweights[k]);
            store_dbias_parts(workgroup, column_of(first, k), dbiases[k]);
        }
    }
}

fn differentiate(row: u32, workgroup: u32) {
    let mean = mean_of(row);

    var sums = vec3f();
    // Iterations: div_ceil(p.span_len, STRIPE)
    for (var first = span_start(); first < row_end(1u); first += STRIPE) {
        revisit(row, first);
        for (var k = 0u; k < HELD; k++) {
            let c = centered(xs[k], column_of(first, k), mean);
            let a = dys[k] * gain_of(weights[k]);
            sums += vec3(dot(c, c), dot(a, c), select(0.0, sum_of(a), CENTERED));
        }
    }
    let means = row_reduce(row, 1u, sums, select(2u, 3u, CENTERED), false) / f32(x.width);
    let rho = inverseSqrt(means.x + p.eps);
    let along = fenced_scalar(means.y * rho);
    let level = select(0.0, means.z, CENTERED);

    // Iterations: div_ceil(p.span_len, STRIPE)
    for (var first = span_start(); first < row_end(LAST_STAGE) && row < x.rows; first += STRIPE) {
        let dsums = fetch_stripe_dsum(row, first);
        revisit(row, first);
        if !FITS { load_parts(workgroup, first, row == workgroup && !ADDS); }
        var dxs: Held;
        var dbranches: Held;
        for (var k = 0u; k < HELD; k++) {
            let unit = fenced(xs[k] - mean) * rho;
            var gradient = rho * (dys[k] * gain_of(weights[k]) - level - unit * along);
            if HAS_DSUM { gradient += unpack_as_dsum(dsums[k]); }
            dxs[k] = pack_as_dx(gradient);
            dbranches[k] = pack_as_dbranch(p.branch_scale * gradient);
            dweights[k] += dys[k] * after_casting(unit);
            dbiases[k] += dys[k];
        }
        put_stripe_dx(row, first, dxs);
        put_stripe_dbranch(row, first, dbranches);
        if !FITS { store_parts(workgroup, first); }
    }
}

fn run(number: u32) {
    // The workgroups of a row's spans count as one, and share a part.
    let workgroup = enter_span(number);
    let step = p.walkers * TEAMS;
    if FITS {
        fetch_operands(team_number(workgroup), 0u);
        weights = fetch_stripe_weight(0u, 0u);
        if ADDS { load_parts(workgroup, 0u, own_share() > 0u); }
    }
    // Iterations: div_ceil(x.rows, p.walkers * TEAMS)
    for (var top = workgroup * TEAMS; top < x.rows; top += step) {
        let row = top + thread / TEAM;
        if FITS {
            unpack_operands();
            fetch_operands(row + step, 0u);
        }
        differentiate(row, workgroup);
    }
    if FITS { store_parts(workgroup, 0u); }
}
