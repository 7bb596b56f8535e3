// A thread packs one cell, and the scales of any block that starts there.
//
// Imports: fault, grid, ops/fp6
// Host: BAD_BLOCK_SCALE, BAD_CODE, p.first_row, block_scales, codes, packed_scales

fn pack_scales(band: u32, block: u32) {
    var word = 0u;
    // Iterations: 4
    for (var row = 4u * band; row < min(4u * band + 4u, block_scales.rows); row++) {
        let scale = bits_block_scales(row, block);
        if scale == 255u { report(BAD_BLOCK_SCALE, p.first_row + row, vec2u(), 0u); }
        word |= min(scale, 254u) << (row % 4u * 8u);
    }
    set_bits_packed_scales(band, block, word);
}

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    var runs: array<vec4u, 4>;
    for (var lane = 0u; lane < 4u; lane++) {
        let row = 4u * at.row + lane;
        for (var i = 0u; i < 4u; i++) {
            let bytes = fetch_codes(row, 4u * (at.column + i)).x;
            runs[i][lane] = ((bytes & 0x20202020u) << 2u) | (bytes & 0x1f1f1f1fu);
            let excess = bytes & 0xc0c0c0c0u;
            if excess != 0u {
                let code = extractBits(bytes, firstTrailingBit(excess) & 24u, 8u);
                report(BAD_CODE, p.first_row + row, vec2(code, 0u), 0u);
            }
        }
    }
    put_runs(at.row, at.column / 4u, runs);
    if at.column % 8u == 0u && has_scales_at(at.row, at.column / 8u) { pack_scales(at.row, at.column / 8u); }
}
