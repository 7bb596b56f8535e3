// Adds up the rows of `parts` in a fixed order.

fn run(workgroup: u32) {
    let column = own_column(workgroup);
    var sum = ZEROS;
    for (var row = own_share(); row < parts.rows; row += 4u * SHARES) {
        sum += (load_parts(row, column) + load_parts(row + SHARES, column))
            + (load_parts(row + 2u * SHARES, column) + load_parts(row + 3u * SHARES, column));
    }
    sum = sum_shares(sum);
    if own_share() == 0u { store_sums(0u, column, sum); }
}
