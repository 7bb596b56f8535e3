// For a tensor that is bound twice: quads that are whole and aligned go at once, the others element by element.

fn is_whole_quad_of_NAME(row: u32, column: u32) -> bool {
    let is_aligned = (NAME.start + row * NAME.stride + column) % 4u == 0u;
    return is_aligned && row < NAME.rows && column < NAME.width && column + 4u <= NAME.width;
}

fn fetch_NAME(row: u32, column: u32) -> vec4u {
    if is_whole_quad_of_NAME(row, column) { return quad_of_NAME(NAME.start + row * NAME.stride + column); }
    return gather_NAME(row, column);
}

fn put_NAME(row: u32, column: u32, words: vec4u) {
    if is_whole_quad_of_NAME(row, column) {
        set_quad_of_NAME(NAME.start + row * NAME.stride + column, words);
    } else {
        scatter_NAME(row, column, words);
    }
}
