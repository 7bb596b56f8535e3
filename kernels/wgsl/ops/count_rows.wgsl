// One workgroup finds what share of a mean each row that is not ignored has.

fn run(workgroup: u32) {
    var kept = 0u;
    for (var row = thread; row < labels.rows; row += THREADS) { kept += u32(any(index_labels(row) != p.ignore_index)); }
    let count = team_sum(f32(kept));
    if thread == 0u { set_share(0u, 0u, select(1.0 / max(count, 1.0), 0.0, count == 0.0)); }
}
