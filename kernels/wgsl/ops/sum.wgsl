// One workgroup adds up a column of terms in a fixed order: result = earlier + factor · Σ terms, or √Σ terms.

fn run(workgroup: u32) {
    var own = vec3f();
    for (var i = thread * 4u; i < terms.width; i += THREADS * 4u) { own += tally(load_terms(0u, i)); }
    var sum = team_sums(own);
    if thread > 0u { return; }
    sum.x *= select(p.factor, get_device_factor(0u, 0u), HAS_DEVICE_FACTOR);
    if TAKES_ROOT { sum.x = sqrt(sum.x); }
    if HAS_EARLIER { sum += tally(vec4(get_earlier(0u, 0u), 0.0, 0.0, 0.0)); }
    set_result(0u, 0u, value_of(sum));
}
