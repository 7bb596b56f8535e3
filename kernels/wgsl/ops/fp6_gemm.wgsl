// y = (x · weightᵀ) · scales + bias, where the weight may hold block scales in place of `scales`.
//
// Imports: ops/fp6_decode
// Host: bias, packed_scales, scales, y

// What of F16_CORRECTION is left to a kernel. With block scales, `after_cell` makes up for it.
const CORRECTION = select(F16_CORRECTION, 1.0, HAS_PACKED_SCALES);

// What sums over one cell are to be multiplied by, one factor after the other. Both are normal, since an adapter may
// flush the least block scale, and their product may overflow.
struct Factors {
    first: vec4f,
    second: vec4f,
}

// A word of ones where there are no scales.
fn scale_word_of(band: u32, cell: u32) -> u32 {
    var word = 0x7f7f7f7fu;
    if has_scales_at(band, cell / 2u) { word = bits_packed_scales(band, cell / 2u); }
    return word;
}

fn factors_in(word: u32) -> Factors {
    let bytes = bytes_in(word);
    let first = select(vec4(F16_CORRECTION), vec4(F16_CORRECTION / 2.0), bytes == vec4(0u));
    return Factors(first, bitcast<vec4f>(max(bytes, vec4(1u)) << vec4(23u)));
}

// The products of a cell are added to `start_of_cell`. Without block scales they go straight to the sums.
fn start_of_cell(sums: vec4f) -> vec4f { return select(sums, ZEROS, HAS_PACKED_SCALES); }

fn after_cell(sums: vec4f, cell_sums: vec4f, factors: Factors) -> vec4f {
    if HAS_PACKED_SCALES { return fenced(cell_sums * factors.first) * factors.second + sums; }
    return cell_sums;
}

fn finish(row: u32, column: u32, sum: f32) {
    set_y(row, column, sum * select(1.0, get_scales(column, 0u), HAS_SCALES) + get_bias(column, 0u));
}
