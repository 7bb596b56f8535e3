// What the passes of RMSNorm and, with CENTERED, LayerNorm share. A team owns a row and holds a stripe of it in
// registers. A row that FITS one stripe is read once; a wider one once for each step.
//
// Imports: team/span_reductions, team/stripes
// Host: CENTERED, FITS, FULL, HAS_OFFSET, HELD, ROUNDS_EARLY, p.offset, p.stage, weight, x
// Importer: fn hold(row: u32, first: u32)

// Spans count columns. Stage 0 finds the mean, and stage 1 the other sums.
fn row_end(stage: u32) -> u32 { return select(span_end(x.width, p.stage == stage), 1u, FITS); }

// The kernel's `hold` loads a stripe into this.
var<private> xs: array<vec4f, HELD>;

fn revisit(row: u32, first: u32) {
    if !FITS { hold(row, first); }
}

fn mean_of(row: u32) -> f32 {
    if !CENTERED { return 0.0; }
    var sum = 0.0;
    // Iterations: div_ceil(p.span_len, STRIPE)
    for (var first = span_start(); first < row_end(0u); first += STRIPE) {
        revisit(row, first);
        for (var k = 0u; k < HELD; k++) {
            sum += sum_of(xs[k]);
        }
    }
    return row_sum(row, 0u, sum) / f32(x.width);
}

fn centered(values: vec4f, column: u32, mean: f32) -> vec4f {
    if !CENTERED { return values; }
    return select(ZEROS, fenced(values - mean), vec4(FULL) | in_row(column, x.width));
}

fn gain_of(words: vec4u) -> vec4f {
    if !HAS_WEIGHT { return vec4(1.0); }
    if !HAS_OFFSET { return unpack_as_weight(words); }
    return unpack_as_weight(words) + p.offset;
}

// x̂ as it meets the weight.
fn after_casting(unit: vec4f) -> vec4f {
    if ROUNDS_EARLY { return round_as_x(unit); }
    return unit;
}
