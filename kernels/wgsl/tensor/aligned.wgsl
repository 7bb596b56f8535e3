// The files of this folder are templates, filled in for each tensor: its NAME, its FORMAT, the SIZE of an element
// in bytes, and the BINDING. A quad travels as the first SIZE words of a vec4u. What lies outside the tensor reads
// as zeros, but for the stripes past its last row, and is not written.
//
// This one is for tensors whose quads are all whole and aligned.

fn fetch_NAME(row: u32, column: u32) -> vec4u {
    var words = vec4u();
    if row < NAME.rows && column < NAME.width { words = quad_of_NAME(NAME.start + row * NAME.stride + column); }
    return words;
}

fn put_NAME(row: u32, column: u32, words: vec4u) {
    if row < NAME.rows && column < NAME.width { set_quad_of_NAME(NAME.start + row * NAME.stride + column, words); }
}
