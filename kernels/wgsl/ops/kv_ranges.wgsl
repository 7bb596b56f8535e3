// The keys that each new token sees. A thread takes a token, and checks its sequence's length if it is the first.
//
// Imports: fault
// Host: THREADS, p.kind, p.limit, p.tokens, p.window, key_ranges, lengths

fn make_ranges(workgroup: u32) {
    let item = workgroup * THREADS + thread;
    let batch = item / max(p.tokens, 1u);
    let length = bits_lengths(min(batch, lengths.rows - 1u), 0u);
    if item < key_ranges.rows {
        let end = select(0u, length + item % p.tokens + 1u, length < p.limit);
        set_bits_key_ranges(item, 0u, end - min(end, p.window));
        set_bits_key_ranges(item, 1u, end);
    }
    let is_bad = batch < lengths.rows && item % max(p.tokens, 1u) == 0u && length >= p.limit;
    if is_lowest(select(NO_ROW, batch, is_bad)) { report(p.kind, batch, sign_extended(length), p.limit); }
}
