// A thread unpacks one cell, and the scales of any block that starts there.
//
// Imports: grid, ops/fp6
// Host: block_scales, codes

fn unpack_scales(band: u32, block: u32) {
    let bytes = scales_of(band, block);
    // Iterations: 4
    for (var row = 4u * band; row < min(4u * band + 4u, block_scales.rows); row++) {
        set_bits_block_scales(row, block, bytes[row % 4u]);
    }
}

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    let runs = runs_of(at.row, at.column / 4u);
    for (var i = 0u; i < 4u; i++) {
        let bytes = ((runs[i] >> vec4(2u)) & vec4(0x20202020u)) | (runs[i] & vec4(0x1f1f1f1fu));
        for (var lane = 0u; lane < 4u; lane++) {
            put_codes(4u * at.row + lane, 4u * (at.column + i), vec4(bytes[lane]));
        }
    }
    if HAS_BLOCK_SCALES && at.column % 8u == 0u && has_scales_at(at.row, at.column / 8u) {
        unpack_scales(at.row, at.column / 8u);
    }
}
