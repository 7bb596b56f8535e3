// A workgroup finds one tensor's trust ratio. Here a segment is the tensor's run of chunks. On shards,
// the first call ends here with the sums.
//
// Imports: list, team/team, ops/optimizer_step
// Host: ADAPTS, HAS_MAX_TRUST, THREADS, p.max_trust, p.min_trust, ratios, shard_squares, squares

fn run(workgroup: u32) {
    let chunks = enter_chunk(workgroup);
    var sums = vec3f();
    // Iterations: div_ceil(longest_segment, THREADS)
    for (var i = thread; i < chunks.segment_len; i += THREADS) {
        sums += vec3(get_squares(chunks.number + i, 0u), get_squares(chunks.number + i, 1u), 0.0);
    }
    sums = team_sums(sums);
    if thread > 0u || is_skipped() { return; }
    if HAS_SHARD_SQUARES {
        set_shard_squares(chunks.tensor, 0u, sums.x);
        set_shard_squares(chunks.tensor, 1u, sums.y);
        return;
    }
    var ratio = 1.0;
    if ADAPTS && sums.x != 0.0 && sums.y != 0.0 {
        ratio = sqrt(sums.x) / sqrt(sums.y);
        if ratio < p.min_trust { ratio = p.min_trust; }
        if HAS_MAX_TRUST && ratio > p.max_trust { ratio = p.max_trust; }
    }
    set_ratios(chunks.tensor, 0u, ratio);
}
