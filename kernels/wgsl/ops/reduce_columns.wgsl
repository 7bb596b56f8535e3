// Reduces the rows of `a_parts` to `a`, and those of `b_parts` to `b`, in a fixed order.
//
// Imports: team/columns
// Host: TAKES_MAX, ITEMS, a, a_parts, b, b_parts

fn run(workgroup: u32) {
    let column = own_column(workgroup);
    var own_a = vec4(select(0.0, minus_infinity(), TAKES_MAX));
    var own_b = own_a;
    for (var row = own_share(); row < max(a_parts.rows, b_parts.rows); row += ITEMS * SHARES) {
        var of_a: array<vec4f, ITEMS>;
        var of_b: array<vec4f, ITEMS>;
        for (var item = 0u; item < ITEMS; item++) {
            of_a[item] = load_a_parts(row + item * SHARES, column);
            of_b[item] = load_b_parts(row + item * SHARES, column);
        }
        for (var item = 0u; item < ITEMS; item++) {
            // A row past the last reads as zeros, which only a maximum would notice.
            if !TAKES_MAX || row + item * SHARES < max(a_parts.rows, b_parts.rows) {
                own_a = combine_quads(own_a, of_a[item], TAKES_MAX);
                own_b = combine_quads(own_b, of_b[item], TAKES_MAX);
            }
        }
    }
    if HAS_A { own_a = reduce_shares(own_a, TAKES_MAX); }
    if HAS_B { own_b = reduce_shares(own_b, TAKES_MAX); }
    if own_share() == 0u {
        store_a(0u, column, own_a);
        store_b(0u, column, own_b);
    }
}
