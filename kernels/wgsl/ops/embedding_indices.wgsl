// One workgroup checks a run of the indices. For a sort it also writes a key for each: its entry, then its
// position.
//
// Imports: fault
// Host: THREADS, p.entries, p.first, p.kind, p.len, indices, keys

fn run(workgroup: u32) {
    var bad = NO_ROW;
    for (var i = thread; i < p.len; i += THREADS) {
        let position = p.first + i;
        let index = index_indices(position);
        if !is_below(index, p.entries) { bad = min(bad, position); }
        set_bits_keys(position, 0u, select(NO_ROW, index.x, is_below(index, p.entries)));
        set_bits_keys(position, 1u, position);
    }
    if is_lowest(bad) { report(p.kind, bad, index_indices(bad), p.entries); }
}
