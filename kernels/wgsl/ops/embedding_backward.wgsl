// With the keys sorted, the first of each entry's run adds up the run's rows of dy, in order and with no atomics.

fn entry_at(i: u32) -> u32 {
    if i >= keys.rows { return ~0u; }
    return bits_keys(i, 0u);
}

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    let entry = entry_at(at.row);
    let row = entry - p.first_entry;
    if entry == ~0u || row >= dtable.rows || entry_at(at.row - 1u) == entry { return; }
    var sum = ZEROS;
    for (var i = at.row; entry_at(i) == entry; i += 4u) {
        for (var k = 0u; k < 4u; k++) { // unrolled
            if entry_at(i + k) == entry { sum += load_dy(bits_keys(i + k, 1u), at.column); }
        }
    }
    store_dtable(row, at.column, load_dtable(row, at.column) + sum);
}
