// AdamW in one pass: 28 bytes a parameter in f32. Limited by memory bandwidth.
//
// Imports: ops/optimizer
// Host: THREADS, max_v

fn run(workgroup: u32) {
    if is_skipped() { return; }
    let chunk = enter_chunk(workgroup);
    let now = step_of(chunk);
    for (var column = chunk.column + thread * 4u; column < end_of(chunk); column += THREADS * 4u) {
        let param = synced_params(column);
        let peak = load_max_v(0u, column);
        var moments = new_moments(now, column);
        store_moments(now, column, moments);
        if HAS_MAX_V {
            // Neither is negative, so their bits compare as they do, and a NaN on either side stays, as in PyTorch.
            moments.v = bitcast<vec4f>(max(magnitude_bits(moments.v), magnitude_bits(peak)));
            store_max_v(0u, column, as_stored(now, column, MAX_SECOND_MOMENT, moments.v));
        }
        store_new_params(now, column, param - now.lr * update_of(now, param, moments));
    }
}
