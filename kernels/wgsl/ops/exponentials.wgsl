// What softmax and cross-entropy share. A team owns a row of `x` and reads it twice, the second time from its end,
// which is the likeliest to be still in cache.
//
// Imports: team/span_reductions, team/stripes
// Host: p.stage, x

// Quads start where those of memory do, so the first may begin before the row.
fn stripes_of(row: u32) -> u32 { return div_ceil(x.width + lead_of(x, row), STRIPE); }
// Spans count stripes. Every stage but the last makes the first reading.
fn end_of_reading(row: u32) -> u32 { return span_end(stripes_of(row), p.stage < LAST_STAGE); }
fn end_of_writing(row: u32) -> u32 { return span_end(stripes_of(row), p.stage == LAST_STAGE); }
fn start_of(row: u32, stripe: u32) -> u32 { return stripe * STRIPE - lead_of(x, row); }

// exp(z − top) for z ≤ top. Masked lanes, and those that would underflow, are 0 without any arithmetic.
fn exp_below(z: vec4f, top: f32, is_masked: vec4<bool>) -> vec4f {
    let below = fenced(z - top);
    let exponentials = select(exp(below), ZEROS, is_masked | (z < vec4(top - 104.0)));
    return keeping_nans(select(below, ZEROS, is_masked), exponentials);
}

// Σ exp(z), as sum · exp(top).
struct Exponentials {
    top: f32,
    sum: f32,
}

fn raised(e: Exponentials, top: f32) -> Exponentials {
    return Exponentials(top, e.sum * exp_below(vec4(e.top), top, vec4(false)).x);
}

fn with_quad(earlier: Exponentials, z: vec4f, is_masked: vec4<bool>) -> Exponentials {
    var e = earlier;
    let top = max_of(select(z, vec4(-F32_MAX), is_masked));
    if top > e.top { e = raised(e, top); }
    return Exponentials(e.top, e.sum + sum_of(exp_below(z, e.top, is_masked)));
}

// Stages 0 and 1.
fn of_row(row: u32, own: Exponentials) -> Exponentials {
    let e = raised(own, row_max(row, 0u, own.top));
    return Exponentials(e.top, row_sum(row, 1u, e.sum));
}
