// For a tensor that is unset or empty.

fn bits_NAME(row: u32, column: u32) -> u32 { return 0u; }
fn set_bits_NAME(row: u32, column: u32, bits: u32) {}
