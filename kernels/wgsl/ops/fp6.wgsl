// The packed form "wgsl/1" of FP6 codes with MANTISSA_BITS of 2 or 3.
//
// A weight is padded with zeros to cells of 4 rows by 16 columns. A cell is a quad of words in each of three
// consecutive rows of `packed`, so that neighbouring threads read neighbouring memory, and a lane is a row.
//
// A row's 16 codes are four runs of four, one code a byte: its sign in bit 7 and the rest in bits 4 to 0, which for
// e3m2 is the high byte of an f16. Runs 0 to 2 are the three words, and run 3 is spread over their bits 6 and 5.
//
// In "wgsl/1+mx", `packed_scales` follows the cells. It has a row for each band of 4 rows, with a word for each block
// of two cells, and a byte is a row.
//
// Imports: prelude
// Host: packed, packed_scales

const CODE_BITS = vec4(0x9f9f9f9fu);

fn merge_bits(mask: u32, ones: vec4u, zeros: vec4u) -> vec4u { return (ones & vec4(mask)) | (zeros & vec4(~mask)); }
fn rotate_left(x: vec4u, by: u32) -> vec4u { return (x << vec4(by)) | (x >> vec4(32u - by)); }

// Bits 6 and 5 of each byte of the runs hold anything.
fn runs_in(a: vec4u, b: vec4u, c: vec4u) -> array<vec4u, 4> {
    let from_a_and_b = merge_bits(0x81818181u, rotate_left(a, 2u), b >> vec4(4u));
    return array(a, b, c, merge_bits(0x18181818u, c >> vec4(2u), from_a_and_b));
}

fn words_of(band: u32, cell: u32) -> array<vec4u, 3> {
    let at = vec2(3u * band, 4u * cell);
    return array(fetch_packed(at.x, at.y), fetch_packed(at.x + 1u, at.y), fetch_packed(at.x + 2u, at.y));
}

fn runs_of(band: u32, cell: u32) -> array<vec4u, 4> {
    let words = words_of(band, cell);
    return runs_in(words[0], words[1], words[2]);
}

fn put_runs(band: u32, cell: u32, runs: array<vec4u, 4>) {
    put_packed(3u * band, 4u * cell, merge_bits(CODE_BITS.x, runs[0], rotate_left(runs[3], 30u)));
    put_packed(3u * band + 1u, 4u * cell, merge_bits(CODE_BITS.x, runs[1], runs[3] << vec4(4u)));
    put_packed(3u * band + 2u, 4u * cell, merge_bits(CODE_BITS.x, runs[2], runs[3] << vec4(2u)));
}

fn has_scales_at(band: u32, block: u32) -> bool {
    return HAS_PACKED_SCALES && band < packed_scales.rows && block < packed_scales.width;
}

fn bytes_in(word: u32) -> vec4u { return (vec4(word) >> (LANES * 8u)) & vec4(255u); }
fn scales_of(band: u32, block: u32) -> vec4u { return bytes_in(bits_packed_scales(band, block)); }
