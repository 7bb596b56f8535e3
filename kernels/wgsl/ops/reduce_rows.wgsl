// A workgroup reduces one span of a row of terms in a fixed order: to their greatest, earlier + Σ terms, or √Σ terms.
//
// Imports: tally, team/team
// Host: TAKES_MAX, TAKES_ROOT, THREADS, p.span_len, earlier, results, terms

fn run(workgroup: u32) {
    let row = workgroup / results.width;
    let span = workgroup % results.width;
    let end = min((span + 1u) * p.span_len, terms.width);
    var own = vec3(select(0.0, minus_infinity(), TAKES_MAX));
    // Iterations: div_ceil(p.span_len, THREADS * 4u)
    for (var column = span * p.span_len + thread * 4u; column < end; column += THREADS * 4u) {
        let quad = load_terms(row, column);
        let top = max_of(select(own.xxxx, quad, in_row(column, terms.width)));
        own = combine(own, select(tally(quad), vec3(top), TAKES_MAX), TAKES_MAX);
    }
    var total = team_reduce(own, select(3u, 1u, TAKES_MAX), TAKES_MAX);
    if thread > 0u { return; }
    if TAKES_ROOT { total.x = sqrt(total.x); }
    if HAS_EARLIER { total += tally(vec4(get_earlier(0u, 0u), 0.0, 0.0, 0.0)); }
    set_results(row, span, select(value_of(total), total.x, TAKES_MAX));
}
