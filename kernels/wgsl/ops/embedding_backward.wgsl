// With the keys sorted, the first of each entry's run adds up the run's rows of dy, in order and with no atomics.
//
// Many keys come in windows, a dispatch each. A run that crosses into the next window hands its sum on in `carried`,
// whose two rows alternate.
//
// Imports: grid
// Host: p.first, p.first_entry, p.len, p.side, carried, dtable, dy, keys

fn entry_at(i: u32) -> u32 {
    if i >= keys.rows { return ~0u; }
    return bits_keys(i, 0u);
}

fn is_in_run(i: u32, entry: u32) -> bool { return (!HAS_CARRIED || i < p.first + p.len) && entry_at(i) == entry; }

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    let own = p.first + at.row;
    let entry = entry_at(own);
    let row = entry - p.first_entry;
    if at.row >= p.len || entry == ~0u || row >= dtable.rows { return; }
    var sum = ZEROS;
    if entry_at(own - 1u) == entry {
        if at.row > 0u { return; }
        sum = load_carried(1u - p.side, at.column);
    }
    // Iterations: div_ceil(p.len, 4u)
    for (var i = own; is_in_run(i, entry); i += 4u) {
        for (var k = 0u; k < 4u; k++) {
            if is_in_run(i + k, entry) { sum += load_dy(bits_keys(i + k, 1u), at.column); }
        }
    }
    if HAS_CARRIED && entry_at(p.first + p.len) == entry {
        store_carried(p.side, at.column, sum);
    } else {
        store_dtable(row, at.column, load_dtable(row, at.column) + sum);
    }
}
