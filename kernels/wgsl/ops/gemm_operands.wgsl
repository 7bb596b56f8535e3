fn a_at(row: u32, term: u32) -> f32 { return get_a(0u, row * p.a_row_stride + term * p.a_column_stride); }
fn b_at(term: u32, column: u32) -> f32 { return get_b(0u, term * p.b_row_stride + column * p.b_column_stride); }
