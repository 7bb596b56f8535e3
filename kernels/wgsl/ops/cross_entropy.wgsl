// Each row's loss and gradient. The first pass sums the exponentials of the classes other than the label, from which
// both the loss and P[label] − 1 follow without cancellation. Limited by memory bandwidth.
//
// Imports: math, ops/cross_entropy_labels, ops/exponentials
// Host: HAS_LOGIT_SCALE, HAS_SMOOTHING, HAS_SOFTCAP, HAS_Z_LOSS, HELD
// Host: p.label_share, p.logit_scale, p.smoothing, p.softcap, p.z_loss
// Host: class_weight, dx, factors, labels, row_losses, x

// ln(1 + x), as 2·atanh(x / (2 + x)) where x is small.
fn log1p(x: f32) -> f32 {
    let t = x / (2.0 + x);
    let s = t * t;
    return select(log(1.0 + x), 2.0 * t * (1.0 + s * (1.0 / 3.0 + s * (0.2 + s / 7.0))), x < 0.25);
}

// Logits after scaling and capping, and their derivatives apart from the factor logit_scale. The selections also
// keep a product from fusing with a later subtraction, which would make z − max(z) differ from 0.
struct Logits {
    z: vec4f,
    slope: vec4f,
    is_masked: vec4<bool>,
}

fn transform(raw: vec4f) -> Logits {
    let is_masked = are_minus_infinity(raw);
    if !HAS_SOFTCAP {
        let scaled = select(fenced(raw * p.logit_scale), raw, is_masked);
        return Logits(select(raw, scaled, HAS_LOGIT_SCALE), vec4(1.0), is_masked);
    }
    let inner = raw * (p.logit_scale / p.softcap);
    let is_flat = (magnitude_bits(raw) == vec4(INFINITY_BITS)) | (abs(inner) > vec4(20.0));
    let side = select(vec4(1.0), vec4(-1.0), bitcast<vec4i>(raw) < vec4(0));
    let t = safe_tanh(inner);
    let z = keeping_nans(raw, fenced(select(p.softcap * t, p.softcap * side, is_flat)));
    return Logits(z, select(1.0 - t * t, ZEROS, is_flat), vec4(false));
}

fn weights_of(column: u32) -> vec4f {
    if HAS_CLASS_WEIGHT { return load_class_weight(0u, column); }
    return select(ZEROS, vec4(1.0), in_row(column, x.width));
}

fn run(workgroup: u32) {
    let row = enter_span(team_number(workgroup));
    let raw_label = index_labels(min(row, x.rows - 1u));
    let counts = row < x.rows && is_kept(raw_label);
    let label = select(0u, raw_label.x, counts);
    let at_label = transform(vec4(as_at_first(row, load_x(row, label & ~3u)[label % 4u])));
    let label_is_masked = at_label.is_masked.x;
    let z_label = select(at_label.z.x, -F32_MAX, label_is_masked);
    // Smoothing sums logits relative to this, so that a large common offset does not cancel.
    let pivot = select(z_label, 0.0, label_is_masked);

    var others = Exponentials(z_label, 0.0);
    // Σ w·(z − pivot), Σ w, and the number of masked classes.
    var smoothed = vec3f();
    // Iterations: p.span_len
    for (var stripe = span_start(); counts && stripe < end_of_reading(row); stripe++) {
        let first = start_of(row, stripe);
        let held = fetch_stripe_x(row, first);
        for (var k = 0u; k < HELD; k++) {
            let column = column_of(first, k);
            let logits = transform(unpack_as_x(held[k]));
            let is_left_out = logits.is_masked | !in_row(column, x.width);
            others = with_quad(others, logits.z, is_left_out | (vec4(label - column) == LANES));
            if HAS_SMOOTHING {
                let w = weights_of(column);
                let above_pivot = select(fenced(logits.z - pivot), ZEROS, is_left_out);
                smoothed += vec3(dot(w, above_pivot), sum_of(w), f32(any(logits.is_masked)));
            }
        }
    }
    others = of_row(row, others);
    if HAS_SMOOTHING { smoothed = row_sums(row, 2u, smoothed); }

    let loss_share = get_factors(0u, LOSS_SHARE);
    let top = others.top;
    let rest = others.sum;
    let own = exp_below(at_label.z, top, at_label.is_masked).x;
    let total = rest + own;
    let log_total = select(log(total), log1p(rest), own == 1.0);
    let hard = p.label_share * weights_of(label & ~3u)[label % 4u];
    let spread = p.smoothing / f32(x.width);
    let soft = spread * smoothed.y;
    let z_slope = select(0.0, get_factors(0u, Z_SHARE) * p.z_loss * (top + log_total), HAS_Z_LOSS);
    if row < x.rows && member() == 0u && speaks_for_row() {
        var loss = hard * (fenced_scalar(top - z_label) + log_total);
        if HAS_SMOOTHING { loss += soft * (fenced_scalar(top - pivot) + log_total) - spread * smoothed.x; }
        loss = select(loss_share * loss, 0.0, loss_share == 0.0);
        if HAS_Z_LOSS { loss += z_slope * (top + log_total); }
        if (label_is_masked || smoothed.z > 0.0) && loss_share != 0.0 { loss = from_bits(INFINITY_BITS); }
        if !counts || total == 0.0 { loss = from_bits(select(NAN_BITS, 0u, is_ignored(raw_label))); }
        set_row_losses(row, 0u, loss);
    }
    if !HAS_DX { return; }

    // The gradient of class j is `per_exponential` · exp(z[j] − top) − `per_weight` · w[j].
    let upstream = get_factors(0u, GRADIENT_FACTOR) * upstream_of(row);
    let apart_from_hard = loss_share * soft + 2.0 * z_slope;
    let per_total = select(upstream / total, from_bits(NAN_BITS), total == 0.0);
    let per_exponential = per_total * (loss_share * hard + apart_from_hard);
    let of_label = per_total * (apart_from_hard * own - loss_share * hard * rest);
    let per_weight = upstream * loss_share * spread;
    // Iterations: p.span_len
    for (var left = end_of_writing(row); left > span_start(); left--) {
        let first = start_of(row, left - 1u);
        var held = Held();
        if counts {
            held = fetch_stripe_x(row, first);
            for (var k = 0u; k < HELD; k++) {
                let column = column_of(first, k);
                let logits = transform(unpack_as_x(held[k]));
                var gradient = per_exponential * exp_below(logits.z, top, logits.is_masked);
                gradient = select(gradient, vec4(of_label), vec4(label - column) == LANES);
                if HAS_SMOOTHING { gradient -= per_weight * weights_of(column); }
                held[k] = pack_as_dx(gradient * logits.slope);
            }
        }
        put_stripe_dx(row, first, held);
    }
}
