// For an unaligned tensor when the adapter has no binding to spare.

fn fetch_NAME(row: u32, column: u32) -> vec4u { return gather_NAME(row, column); }
fn put_NAME(row: u32, column: u32, words: vec4u) { scatter_NAME(row, column, words); }
