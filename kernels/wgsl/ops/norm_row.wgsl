// What the passes of RMSNorm and, with CENTERED, LayerNorm share. A team owns a row and holds a stripe of it in
// registers, HELD quads a member. A row that FITS one stripe is read once; a wider one once for each step.

const STRIPE = TEAM * HELD * 4u;

fn stripes() -> u32 { return select(div_ceil(x.width, STRIPE), 1u, FITS); }
fn column_of(stripe: u32, k: u32) -> u32 { return stripe * STRIPE + (k * TEAM + member()) * 4u; }

// The kernel's `hold` loads a stripe into this.
var<private> xs: array<vec4f, HELD>;

fn revisit(row: u32, stripe: u32) {
    if !FITS { hold(row, stripe); }
}

fn mean_of(row: u32) -> f32 {
    if !CENTERED { return 0.0; }
    var sum = 0.0;
    for (var stripe = 0u; stripe < stripes(); stripe++) {
        revisit(row, stripe);
        for (var k = 0u; k < HELD; k++) { // unrolled
            sum += sum_of(xs[k]);
        }
    }
    return team_sum(sum) / f32(x.width);
}

fn centered(values: vec4f, column: u32, mean: f32) -> vec4f {
    if !CENTERED { return values; }
    return select(ZEROS, values - mean, in_row(column, x.width));
}

fn gain(column: u32) -> vec4f {
    if !HAS_WEIGHT { return vec4(1.0); }
    if !HAS_OFFSET { return load_weight(0u, column); }
    return load_weight(0u, column) + p.offset;
}

// x̂ as it meets the weight.
fn after_casting(unit: vec4f) -> vec4f {
    if ROUNDS_EARLY { return round_as_x(unit); }
    return unit;
}
