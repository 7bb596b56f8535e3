// A thread packs one cell.

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    var runs: array<vec4u, 4>;
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        let row = 4u * at.row + lane;
        for (var i = 0u; i < 4u; i++) { // unrolled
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
}
