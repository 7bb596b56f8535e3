fn gather_NAME(row: u32, column: u32) -> vec4u {
    var words = vec4u();
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        if row < NAME.rows && column + lane < NAME.width {
            words[lane * SIZEu / 4u] |= bits_NAME(row, column + lane) << (lane * SIZEu % 4u * 8u);
        }
    }
    return words;
}

fn scatter_NAME(row: u32, column: u32, words: vec4u) {
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        if row < NAME.rows && column + lane < NAME.width {
            set_bits_NAME(row, column + lane, words[lane * SIZEu / 4u] >> (lane * SIZEu % 4u * 8u));
        }
    }
}
