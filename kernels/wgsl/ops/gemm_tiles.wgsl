// The plain matrix product, for any strides.
//
// Imports: ops/gemm, ops/product, ops/tile_product
// Host: p.a_column_stride, p.a_row_stride, p.b_column_stride, p.b_row_stride, p.k, p.m, p.n, a, b

fn a_at(row: u32, term: u32) -> f32 { return get_a(0u, row * p.a_row_stride + term * p.a_column_stride); }
fn b_at(term: u32, column: u32) -> f32 { return get_b(0u, term * p.b_row_stride + column * p.b_column_stride); }

fn run(workgroup: u32) {
    let top = workgroup / div_ceil(p.n, SIDE) * SIDE;
    let left = workgroup % div_ceil(p.n, SIDE) * SIDE;
    let sums = multiply_tile(top, p.m, left, p.k);
    for (var r = 0u; r < 4u; r++) {
        finish_quad(top + own_corner().x + r, left + own_corner().y, sums[r]);
    }
}
