// A member's part of the stripe that starts at column `first`.

fn fetch_stripe_NAME(row: u32, first: u32) -> Held {
    var held: Held;
    for (var k = 0u; k < HELD; k++) { // unrolled
        held[k] = fetch_NAME(row, column_of(first, k));
    }
    return held;
}

fn put_stripe_NAME(row: u32, first: u32, held: Held) {
    for (var k = 0u; k < HELD; k++) { // unrolled
        put_NAME(row, column_of(first, k), held[k]);
    }
}
