// An i32 is a row of one word, and an i64 a row of two.
fn index_NAME(row: u32) -> vec2u {
    let low = bits_NAME(row, 0u);
    if NAME.width == 2u { return vec2(low, bits_NAME(row, 1u)); }
    return vec2(low, bitcast<u32>(bitcast<i32>(low) >> 31u));
}
