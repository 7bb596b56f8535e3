// LAMB's second pass, which forms u again rather than store it. Limited by memory bandwidth.
//
// Imports: ops/optimizer
// Host: THREADS, m, params, ratios, v

fn run(workgroup: u32) {
    if is_skipped() { return; }
    let chunk = enter_chunk(workgroup);
    let now = step_of(chunk);
    let size = now.lr * get_ratios(chunk.tensor, 0u);
    for (var column = chunk.column + thread * 4u; column < end_of(chunk); column += THREADS * 4u) {
        let param = load_params(0u, column);
        let moments = Moments(load_m(0u, column), load_v(0u, column));
        store_new_params(now, column, param - size * update_of(now, param, moments));
    }
}
