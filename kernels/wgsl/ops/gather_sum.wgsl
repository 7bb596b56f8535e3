// A thread adds up one quad of one sum. Limited by memory bandwidth.
//
// Imports: grid
// Host: p.terms, rows, table, weights, y

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    if at.row >= y.rows { return; }
    var sum = ZEROS;
    for (var k = 0u; k < p.terms; k++) {
        let row = bits_rows(at.row * p.terms + k, 0u);
        let weight = select(1.0, get_weights(at.row * p.terms + k, 0u), HAS_WEIGHTS);
        if row < table.rows { sum += weight * load_table(row, at.column); }
    }
    store_y(at.row, at.column, sum);
}
