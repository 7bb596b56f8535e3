// Draws a token with no sorting. A cut is the least key that it keeps, and a sweep over the row finds two of its bits.
//
// Imports: fault, ops/noise, ops/ranking, team/team
// Host: CUTS_BY_COUNT, CUTS_BY_WEIGHT, SWEEPS, THREADS, p.first, p.kind, p.len, p.seed, p.temperature, p.top_k, p.top_p
// Host: counters, tokens, x

var<workgroup> runs: array<f32, THREADS>;
var<private> row: u32;
var<private> top: f32;
var<private> least_kept: u32;

fn weight_of(logit: f32) -> f32 {
    if key_of(logit) < least_kept || are_minus_infinity(vec4(logit)).x { return 0.0; }
    if logit == top { return 1.0; }
    let gap = fenced_scalar(top - logit);
    // Beyond this the quotient could overflow.
    return select(exp(-gap / p.temperature), 0.0, gap > 100.0 * p.temperature);
}

fn weight_at(column: u32) -> f32 {
    return select(0.0, weight_of(get_x(row, min(column, x.width - 1u))), column < x.width);
}

// The greatest key from which on the weights, or else the tokens, add up to `amount`.
fn cut(by_weight: bool, amount: f32) -> u32 {
    var found = 0u;
    // Iterations: SWEEPS
    for (var shift = 30; shift >= 32 - 2 * i32(SWEEPS); shift -= 2) {
        var sums = vec3f();
        for (var column = thread; column < x.width; column += THREADS) {
            let logit = get_x(row, column);
            let reaches = vec3(key_of(logit)) >= (vec3(found) | (vec3u(1, 2, 3) << vec3(u32(shift))));
            sums += select(vec3f(), vec3(select(1.0, weight_of(logit), by_weight)), reaches);
        }
        found |= dot(vec3u(team_sums(sums) >= vec3(amount)), vec3u(1)) << u32(shift);
    }
    return found;
}

fn weight_of_run() -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < p.len; i++) {
        sum += weight_at(thread * p.len + i);
    }
    return sum;
}

// The first thread finds the run, and then the column in that. Where rounding leaves some over, it takes the last that
// has any weight.
fn find(share: f32) -> u32 {
    var found = vec2u();
    var passed = 0.0;
    var before = 0.0;
    // Iterations: THREADS
    for (var i = 0u; i < THREADS; i++) {
        if runs[i] > 0.0 && passed <= share {
            found.x = i * p.len;
            before = passed;
        }
        passed += runs[i];
    }
    passed = 0.0;
    for (var i = 0u; i < p.len; i++) {
        let weight = weight_at(found.x + i);
        if weight > 0.0 && passed <= fenced_scalar(share - before) { found.y = i; }
        passed += weight;
    }
    return found.x + found.y;
}

fn run(workgroup: u32) {
    row = workgroup;
    let greatest = ~greatest_of_all(greatest_of_thread(row)).y;
    top = get_x(row, greatest);
    var total = 0.0;
    if p.temperature > 0.0 {
        if CUTS_BY_COUNT { least_kept = cut(false, p.top_k); }
        if CUTS_BY_WEIGHT { least_kept = cut(true, max(p.top_p * team_sum(weight_of_run()), 1.0)); }
        runs[thread] = weight_of_run();
        total = team_sum(runs[thread]);
    }
    workgroupBarrier();
    if thread > 0u { return; }
    let counter = bits_counters(row, 0u);
    let noise = extend_key(extend_key(extend_key(extend_key(0u, p.seed.x), p.seed.y), counter), p.first + row);
    var token = greatest;
    if p.temperature > 0.0 { token = find(f32(noise >> 8u) * 0x1p-24f * total); }
    if !is_finite(top) {
        report(p.kind, p.first + row, vec2u(), 0u);
        token = 0u;
    }
    set_bits_tokens(row, 0u, token);
    set_bits_counters(row, 0u, counter + 1u);
}
