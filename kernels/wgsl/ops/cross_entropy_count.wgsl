// One workgroup checks and counts the labels, and works out the factors of every row. Long lists come in runs, a
// dispatch each, and the factors of the last one stand.
//
// Imports: fault, team/team, ops/cross_entropy_labels
// Host: BAD_LABEL, IS_MEAN, THREADS
// Host: p.classes, p.first, p.gradient_factor, p.len, p.z_loss
// Host: batch_labels, class_weight, divisor, factors, gradient_unit, labels

// The columns of `factors` that hold the totals so far.
const TOTALS = vec4u(3, 4, 5, 6);

fn weight_of(column: u32) -> f32 { return select(1.0, get_class_weight(0u, column), HAS_CLASS_WEIGHT); }

fn share_of(count: f32) -> f32 {
    if !IS_MEAN { return 1.0; }
    let by = select(count, get_divisor(0u, 0u), HAS_DIVISOR);
    if by == 0.0 { return 0.0; }
    return 1.0 / by;
}

fn end_of_run(len: u32) -> u32 { return min(p.first + p.len, len); }

// The largest upstream gradient and class weight.
fn peaks_of_run() -> vec2f {
    var upstream = 0.0;
    // Iterations: div_ceil(p.len, THREADS)
    for (var row = p.first + thread; row < end_of_run(labels.rows); row += THREADS) {
        if is_kept(index_labels(row)) { upstream = max(upstream, abs(upstream_of(row))); }
    }
    var weight = f32(!HAS_CLASS_WEIGHT);
    // Iterations: div_ceil(p.len, THREADS)
    for (var j = p.first + thread; j < end_of_run(class_weight.width); j += THREADS) {
        weight = max(weight, abs(weight_of(j)));
    }
    return vec2(team_max(upstream), team_max(weight));
}

// About a 1024th of the largest gradient that the options allow.
fn unit_of(loss_share: f32, z_share: f32, peaks: vec2f) -> f32 {
    let largest = abs(loss_share) * peaks.y + 64.0 * p.z_loss * abs(z_share);
    let unit = abs(p.gradient_factor) * peaks.x * largest / 1024.0;
    return select(1.0, unit, HAS_GRADIENT_UNIT && is_finite(unit) && unit >= F32_MIN_NORMAL);
}

// `totals` are the kept rows' weight and number, then the peaks.
fn set_all_factors(of_run: vec4f) {
    var totals = of_run;
    for (var i = 0u; i < 4u; i++) {
        if p.first > 0u {
            let earlier = get_factors(0u, TOTALS[i]);
            totals[i] = select(max(earlier, totals[i]), earlier + totals[i], i < 2u);
        }
        set_factors(0u, TOTALS[i], totals[i]);
    }
    let loss_share = share_of(totals.x);
    let z_share = share_of(totals.y);
    let unit = unit_of(loss_share, z_share, totals.zw);
    set_factors(0u, LOSS_SHARE, loss_share);
    set_factors(0u, Z_SHARE, z_share);
    set_factors(0u, GRADIENT_FACTOR, p.gradient_factor / unit);
    set_gradient_unit(0u, 0u, unit);
}

fn run(workgroup: u32) {
    var weight = 0.0;
    var kept = 0u;
    var bad = NO_ROW;
    // Iterations: div_ceil(p.len, THREADS)
    for (var row = p.first + thread; row < end_of_run(batch_labels.rows); row += THREADS) {
        let label = index_batch_labels(row);
        if is_kept(label) {
            kept++;
            weight += weight_of(label.x);
        } else if !is_ignored(label) {
            bad = min(bad, row);
        }
    }
    let counts = team_sums(vec3(weight, f32(kept), 0.0));
    var peaks = vec2f();
    if HAS_GRADIENT_UNIT { peaks = peaks_of_run(); }
    if thread == 0u { set_all_factors(vec4(counts.xy, peaks)); }
    if is_lowest(bad) { report(BAD_LABEL, bad, index_batch_labels(bad), p.classes); }
}
