// dx = ρ · (a − mean(a) − x̂ · mean(a·x̂)) + dsum, for a = dy · gain. A fixed number of teams walk all the rows, and
// each leaves its own part of the sums for dweight and dbias. Limited by memory bandwidth.

var<private> dys: array<vec4f, HELD>;
// The team's parts, while they fit registers.
var<private> dweights: array<vec4f, HELD>;
var<private> dbiases: array<vec4f, HELD>;

fn hold(row: u32, stripe: u32) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        xs[k] = load_x(row, column_of(stripe, k));
        dys[k] = load_dy(row, column_of(stripe, k));
    }
}

fn load_parts(team: u32, stripe: u32, is_first: bool) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        dweights[k] = select(load_dweight_parts(team, column_of(stripe, k)), ZEROS, is_first);
        dbiases[k] = select(load_dbias_parts(team, column_of(stripe, k)), ZEROS, is_first);
    }
}

fn store_parts(team: u32, stripe: u32) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        store_dweight_parts(team, column_of(stripe, k), dweights[k]);
        store_dbias_parts(team, column_of(stripe, k), dbiases[k]);
    }
}

fn differentiate(row: u32, team: u32) {
    if FITS { hold(row, 0u); }
    let mean = mean_of(row);

    var sums = vec3f();
    for (var stripe = 0u; stripe < stripes(); stripe++) {
        revisit(row, stripe);
        for (var k = 0u; k < HELD; k++) { // unrolled
            let c = centered(xs[k], column_of(stripe, k), mean);
            let a = dys[k] * gain(column_of(stripe, k));
            sums += vec3(dot(c, c), dot(a, c), select(0.0, sum_of(a), CENTERED));
        }
    }
    let means = team_sums(sums) / f32(x.width);
    let rho = inverseSqrt(means.x + p.eps);
    let along = means.y * rho;
    let level = select(0.0, means.z, CENTERED);

    for (var stripe = 0u; stripe < stripes() && row < x.rows; stripe++) {
        revisit(row, stripe);
        if !FITS { load_parts(team, stripe, row == team); }
        for (var k = 0u; k < HELD; k++) { // unrolled
            let column = column_of(stripe, k);
            let unit = (xs[k] - mean) * rho;
            var gradient = rho * (dys[k] * gain(column) - level - unit * along);
            if HAS_DSUM { gradient += load_dsum(row, column); }
            store_dx(row, column, gradient);
            store_dbranch(row, column, p.branch_scale * gradient);
            dweights[k] += dys[k] * after_casting(unit);
            dbiases[k] += dys[k];
        }
        if !FITS { store_parts(team, stripe); }
    }
}

fn run(workgroup: u32) {
    let team = team_number(workgroup);
    for (var first = workgroup * TEAMS; first < x.rows; first += p.workgroups * TEAMS) {
        differentiate(first + thread / TEAM, team);
    }
    if FITS { store_parts(team, 0u); }
}
