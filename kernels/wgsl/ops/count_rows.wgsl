// One workgroup finds what share of a mean each row that is not ignored has. Many labels come in runs, a dispatch
// each, so the count so far is kept after the share.

fn run(workgroup: u32) {
    var kept = 0u;
    for (var i = thread; i < p.len; i += THREADS) { kept += u32(any(index_labels(p.first + i) != p.ignore_index)); }
    var count = team_sum(f32(kept));
    if thread > 0u { return; }
    if p.first > 0u { count += get_share(0u, 1u); }
    set_share(0u, 0u, select(1.0 / max(count, 1.0), 0.0, count == 0.0));
    set_share(0u, 1u, count);
}
