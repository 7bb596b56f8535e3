// Adds a run of queries of one sequence to the gradient of the sinks, which `sums` carries. A workgroup takes a head.
//
// Imports: team/team
// Host: THREADS, p.first, p.group, p.is_first, p.len, p.queries, dsinks, sinks, statistics, sums

fn run(head: u32) {
    let sink = get_sinks(head, 0u) * LOG2_E;
    var sum = 0.0;
    for (var i = thread; i < p.len; i += THREADS) {
        let own = load_statistics((head / p.group * p.queries + p.first + i) * p.group + head % p.group, 0u);
        sum -= select(exp2(sink - own.z), 0.0, own.z == F32_MAX) * own.w;
    }
    sum = team_sum(sum);
    if thread > 0u { return; }
    if p.is_first == 0u { sum += get_sums(head, 0u); }
    set_sums(head, 0u, sum);
    set_dsinks(head, 0u, sum);
}
