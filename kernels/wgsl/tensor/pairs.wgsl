// Stripes of a 16-bit tensor whose rows start and end on multiples of eight elements: two quads move at once.

@group(0) @binding(BINDING) var<storage, read_write> NAME_pairs: array<vec4u>;

fn pair_of_NAME(row: u32, column: u32) -> u32 { return (NAME.start + row * NAME.stride) / 8u + column / 8u; }

fn fetch_NAME(row: u32, column: u32) -> vec4u {
    var words = vec4u();
    if row < NAME.rows && column < NAME.width { words = NAME_pairs[pair_of_NAME(row, column)]; }
    return select(words, words.zwxy, column % 8u == 4u);
}

fn fetch_stripe_NAME(row: u32, first: u32) -> Held {
    var held: Held;
    let own = pair_of_NAME(min(row, NAME.rows - 1u), column_of(first, 0u));
    for (var j = 0u; j < PAIRS; j++) { // unrolled
        if FULL || column_of(first, 2u * j) < NAME.width { held[2u * j] = NAME_pairs[own + j * TEAM]; }
        held[2u * j + 1u] = held[2u * j].zwxy;
    }
    return held;
}

fn put_stripe_NAME(row: u32, first: u32, held: Held) {
    for (var j = 0u; j < PAIRS; j++) { // unrolled
        let column = column_of(first, 2u * j);
        let words = vec4(held[2u * j].xy, held[2u * j + 1u].xy);
        if row < NAME.rows && (FULL || column < NAME.width) { NAME_pairs[pair_of_NAME(row, column)] = words; }
    }
}
