// LAMB needs a tensor's norms before it can change any element. Its first pass stores the moments and each chunk's
// sums of p² and u². With the second that is 40 bytes a parameter. Limited by memory bandwidth.
//
// Imports: team/team, ops/optimizer
// Host: THREADS, squares

fn run(workgroup: u32) {
    let chunk = enter_chunk(workgroup);
    let now = step_of(chunk);
    let end = select(end_of(chunk), 0u, is_skipped());
    var sums = vec3f();
    for (var column = chunk.column + thread * 4u; column < end; column += THREADS * 4u) {
        let param = synced_params(column);
        let moments = store_moments(now, column, new_moments(now, column));
        let u = select(ZEROS, update_of(now, param, moments), in_row(column, chunk.segment_len));
        sums += vec3(dot(param, param), dot(u, u), 0.0);
    }
    sums = team_sums(sums);
    if thread == 0u {
        set_squares(chunk.number, 0u, sums.x);
        set_squares(chunk.number, 1u, sums.y);
    }
}
