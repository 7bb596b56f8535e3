// The arithmetic of the accessors that the host generates. For a tensor `x` it defines the view `x`, the constant
// HAS_X, and by how the kernel takes it:
//
//   elements   bits_x, set_bits_x; get_x, set_x; index_x           The kernel keeps within bounds.
//   quads      fetch_x, put_x; load_x, store_x                     What lies outside reads as zeros and is not written.
//   stripes    fetch_x, fetch_stripe_x, put_stripe_x; load_x       Likewise, but for the stripes past the last row.
//
// Quads and stripes of floats also have unpack_as_x, pack_as_x and round_as_x. A quad travels as the first `size` words
// of a vec4u, where `size` is that of an element in bytes. A tensor that is unset or empty reads as zeros.
//
// Imports: prelude
// Host: ALIGNED

fn element_of(tensor: Tensor, row: u32, column: u32) -> u32 { return tensor.start + row * tensor.stride + column; }
fn pair_of(tensor: Tensor, row: u32, column: u32) -> u32 { return element_of(tensor, row, 0u) / 8u + column / 8u; }
fn contains(tensor: Tensor, row: u32, column: u32) -> bool { return row < tensor.rows && column < tensor.width; }

// How far before a row a quad of memory starts.
fn lead_of(tensor: Tensor, row: u32) -> u32 { return select(element_of(tensor, row, 0u) % 4u, 0u, ALIGNED); }

fn is_whole_quad(tensor: Tensor, row: u32, column: u32) -> bool {
    let is_aligned = element_of(tensor, row, column) % 4u == 0u;
    return is_aligned && contains(tensor, row, column) && column + 4u <= tensor.width;
}

// Which lanes of the quad at `column` exist, as four bits.
fn lanes_within(tensor: Tensor, row: u32, column: u32) -> u32 {
    return select(0u, dot(vec4u(in_row(column, tensor.width)), vec4u(1, 2, 4, 8)), row < tensor.rows);
}

fn shift_of(element: u32, size: u32) -> u32 { return element * size % 4u * 8u; }
fn low_bytes(bits: u32, size: u32) -> u32 { return bits & (~0u >> (32u - size * 8u)); }
fn out_of_word(word: u32, element: u32, size: u32) -> u32 { return low_bytes(word >> shift_of(element, size), size); }
fn into_word(bits: u32, element: u32, size: u32) -> u32 { return low_bytes(bits, size) << shift_of(element, size); }
fn out_of_quad(words: vec4u, lane: u32, size: u32) -> u32 { return words[lane * size / 4u] >> shift_of(lane, size); }

fn into_quad(bits: u32, lane: u32, size: u32) -> vec4u {
    return select(vec4u(), vec4(bits << shift_of(lane, size)), LANES == vec4(lane * size / 4u));
}

// An index is a row of two words if it is an i64, and of one if it is an i32.
fn sign_extended(low: u32) -> vec2u { return vec2(low, bitcast<u32>(bitcast<i32>(low) >> 31u)); }
