fn get_NAME(row: u32, column: u32) -> f32 { return unpack_FORMAT(vec4(bits_NAME(row, column))).x; }
fn set_NAME(row: u32, column: u32, value: f32) { set_bits_NAME(row, column, pack_FORMAT(vec4(value)).x); }
