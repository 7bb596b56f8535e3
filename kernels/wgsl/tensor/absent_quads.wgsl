// For a tensor that is unset or empty.

fn fetch_NAME(row: u32, column: u32) -> vec4u { return vec4u(); }
fn put_NAME(row: u32, column: u32, words: vec4u) {}
