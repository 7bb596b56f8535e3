// Stripes of a tensor that is bound twice. Away from a row's ends, one test serves all of a member's quads.

fn are_whole_quads_of_NAME(row: u32, first: u32) -> bool {
    return is_whole_quad_of_NAME(row, column_of(first, 0u)) && column_of(first, HELD - 1u) + 4u <= NAME.width;
}

fn fetch_stripe_NAME(row: u32, first: u32) -> Held {
    var held: Held;
    if are_whole_quads_of_NAME(row, first) {
        for (var k = 0u; k < HELD; k++) { // unrolled
            held[k] = quad_of_NAME(NAME.start + row * NAME.stride + column_of(first, k));
        }
    } else {
        for (var k = 0u; k < HELD; k++) { // unrolled
            held[k] = fetch_NAME(row, column_of(first, k));
        }
    }
    return held;
}

fn put_stripe_NAME(row: u32, first: u32, held: Held) {
    if are_whole_quads_of_NAME(row, first) {
        for (var k = 0u; k < HELD; k++) { // unrolled
            set_quad_of_NAME(NAME.start + row * NAME.stride + column_of(first, k), held[k]);
        }
    } else {
        for (var k = 0u; k < HELD; k++) { // unrolled
            put_NAME(row, column_of(first, k), held[k]);
        }
    }
}
