// Quads, element by element. The loops are not worth their size unrolled.

fn gather_NAME(row: u32, column: u32) -> vec4u {
    var words = vec4u();
    // Turns: 4
    for (var lanes = lanes_within(NAME, row, column); lanes != 0u; lanes &= lanes - 1u) {
        let lane = firstTrailingBit(lanes);
        let bits = bits_NAME(row, column + lane) << (lane * SIZEu % 4u * 8u);
        words |= select(vec4u(), vec4(bits), LANES == vec4(lane * SIZEu / 4u));
    }
    return words;
}

fn scatter_NAME(row: u32, column: u32, words: vec4u) {
    // Turns: 4
    for (var lanes = lanes_within(NAME, row, column); lanes != 0u; lanes &= lanes - 1u) {
        let lane = firstTrailingBit(lanes);
        set_bits_NAME(row, column + lane, words[lane * SIZEu / 4u] >> (lane * SIZEu % 4u * 8u));
    }
}
