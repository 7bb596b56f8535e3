// Stripes of an aligned tensor whose rows end where a stripe does.

fn fetch_stripe_NAME(row: u32, first: u32) -> Held {
    let start = NAME.start + min(row, NAME.rows - 1u) * NAME.stride;
    var held: Held;
    for (var k = 0u; k < HELD; k++) { // unrolled
        held[k] = quad_of_NAME(start + column_of(first, k));
    }
    return held;
}

fn put_stripe_NAME(row: u32, first: u32, held: Held) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        put_NAME(row, column_of(first, k), held[k]);
    }
}
