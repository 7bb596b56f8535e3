// KL and Jensen-Shannon divergences. No element depends on another, so each gets its loss and gradient in one pass,
// and a workgroup leaves the sum of its losses. Limited by memory bandwidth.

struct Terms {
    loss: vec4f,
    slope: vec4f,
}

fn probability_of(logarithm: vec4f) -> vec4f {
    let is_zero = are_minus_infinity(logarithm) | (logarithm < vec4(-104.0));
    return keeping_nans(logarithm, select(exp(logarithm), ZEROS, is_zero));
}

// a · (ln a − ln b). It is 0 where a is, whatever the logarithms hold, and else infinite where b is 0.
fn excess(a: vec4f, log_a: vec4f, log_b: vec4f) -> vec4f {
    let term = select(a * fenced(log_a - log_b), vec4(from_bits(INFINITY_BITS)), are_minus_infinity(log_b));
    return select(term, ZEROS, magnitude_bits(a) < vec4(bitcast<u32>(F32_MIN_NORMAL)));
}

// Everything is relative to the larger probability, so the mixture cannot underflow.
fn mixed(raw_q: vec4f, raw_p: vec4f) -> Terms {
    let log_q = select(raw_q, vec4(-F32_MAX), are_minus_infinity(raw_q));
    let log_p = select(raw_p, vec4(-F32_MAX), are_minus_infinity(raw_p));
    let top = max(log_q, log_p);
    let below_q = fenced(log_q - top);
    let below_p = fenced(log_p - top);
    let ratio = probability_of(below_q + below_p);
    let student = p.student_share * select(ratio, vec4(1.0), below_q == ZEROS);
    let teacher = p.beta * select(ratio, vec4(1.0), below_p == ZEROS);
    let log_mixture = log(student + teacher);
    let slope = excess(student * probability_of(top), below_q, log_mixture);
    return Terms(slope + excess(teacher * probability_of(top), below_p, log_mixture), slope);
}

fn terms_of(log_q: vec4f, goal: vec4f) -> Terms {
    if !GOAL_IS_LOG { return Terms(excess(goal, log(goal), log_q), -goal); }
    if !IS_JSD || p.beta == 0.0 { return Terms(excess(probability_of(goal), goal, log_q), -probability_of(goal)); }
    if p.student_share > 0.0 { return mixed(log_q, goal); }
    let q = probability_of(log_q);
    return Terms(excess(q, log_q, goal), excess(q, log_q + 1.0, goal));
}

fn run(workgroup: u32) {
    var log_qs: array<vec4u, TURNS>;
    var goals: array<vec4u, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let at = place_of(workgroup, turn);
        log_qs[turn] = fetch_x(at.row, at.column);
        goals[turn] = fetch_goal(at.row, at.column);
    }
    let share = select(p.share, get_counted_share(0u, 0u), HAS_COUNTED_SHARE);
    let factor = share * p.grad_scale * select(1.0, get_dloss(0u, 0u), HAS_DLOSS);
    var sum = vec3f();
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let at = place_of(workgroup, turn);
        var counts = at.row < x.rows;
        if HAS_LABELS && counts { counts = any(index_labels(at.row) != p.ignore_index); }
        let terms = terms_of(unpack_as_x(log_qs[turn]), unpack_as_goal(goals[turn]));
        let upstream = factor * select(vec4(1.0), load_dlosses(at.row, at.column), HAS_DLOSSES);
        store_dx(at.row, at.column, select(ZEROS, upstream * terms.slope, counts));
        store_losses(at.row, at.column, terms.loss);
        sum += tally(select(ZEROS, terms.loss, in_row(at.column, x.width) & vec4(counts)));
    }
    if !HAS_PARTS { return; }
    sum = team_sums(sum);
    if thread == 0u { set_parts(0u, workgroup, value_of(sum)); }
}
