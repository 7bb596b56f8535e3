// c = alpha · sum + beta · c, with any strides.
//
// Host: p.alpha, p.beta, p.c_column_stride, p.c_row_stride, c, device_alpha

fn finish(row: u32, column: u32, sum: f32) {
    let at = row * p.c_row_stride + column * p.c_column_stride;
    var result = select(p.alpha, get_device_alpha(0u, 0u), HAS_DEVICE_ALPHA) * sum;
    if p.beta != 0.0 { result += p.beta * get_c(0u, at); }
    set_c(0u, at, result);
}
