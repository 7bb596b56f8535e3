// One workgroup checks and counts the labels, and works out the factors of every row.

fn weight_of(column: u32) -> f32 { return select(1.0, get_class_weight(0u, column), HAS_CLASS_WEIGHT); }

fn share_of(count: f32) -> f32 {
    if !IS_MEAN { return 1.0; }
    let by = select(count, get_divisor(0u, 0u), HAS_DIVISOR);
    if by == 0.0 { return 0.0; }
    return 1.0 / by;
}

// About a 1024th of the largest gradient that the options allow.
fn unit_of(loss_share: f32, z_share: f32) -> f32 {
    var upstream = 0.0;
    for (var row = thread; row < labels.rows; row += THREADS) {
        if is_kept(index_labels(row)) { upstream = max(upstream, abs(upstream_of(row))); }
    }
    var weight = f32(!HAS_CLASS_WEIGHT);
    for (var j = thread; j < class_weight.width; j += THREADS) { weight = max(weight, abs(weight_of(j))); }
    let largest = abs(loss_share) * team_max(weight) + 64.0 * p.z_loss * abs(z_share);
    let unit = abs(p.gradient_factor) * team_max(upstream) * largest / 1024.0;
    return select(1.0, unit, is_finite(unit) && unit >= F32_MIN_NORMAL);
}

fn run(workgroup: u32) {
    var weight = 0.0;
    var kept = 0u;
    var bad = NO_ROW;
    for (var row = thread; row < batch_labels.rows; row += THREADS) {
        let label = index_batch_labels(row);
        if is_kept(label) {
            kept++;
            weight += weight_of(label.x);
        } else if !is_ignored(label) {
            bad = min(bad, row);
        }
    }
    let counts = team_sums(vec3(weight, f32(kept), 0.0));
    let loss_share = share_of(counts.x);
    let z_share = share_of(counts.y);
    var unit = 1.0;
    if HAS_GRADIENT_UNIT { unit = unit_of(loss_share, z_share); }
    if thread == 0u {
        set_factors(0u, LOSS_SHARE, loss_share);
        set_factors(0u, Z_SHARE, z_share);
        set_factors(0u, GRADIENT_FACTOR, p.gradient_factor / unit);
        set_gradient_unit(0u, 0u, unit);
    }
    if is_lowest(bad) { report(BAD_LABEL, bad, index_batch_labels(bad), p.classes); }
}
