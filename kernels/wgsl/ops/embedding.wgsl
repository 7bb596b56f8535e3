// y[i] = table[indices[i]]. A table too large to bind comes in parts, and the first writes the rows of bad indices.
//
// Imports: grid
// Host: ITEMS, p.entries, p.first_entry, indices, table, y

fn run(workgroup: u32) {
    for (var item = 0u; item < ITEMS; item++) {
        let at = place_of(workgroup, item);
        let index = index_indices(min(at.row, y.rows - 1u));
        let entry = select(~0u, index.x - p.first_entry, is_below(index, p.entries));
        if entry < table.rows || p.first_entry == 0u { put_y(at.row, at.column, fetch_table(entry, at.column)); }
    }
}
