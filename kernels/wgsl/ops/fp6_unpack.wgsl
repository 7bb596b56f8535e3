// A thread unpacks one cell.

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    let runs = runs_of(at.row, at.column / 4u);
    for (var i = 0u; i < 4u; i++) { // unrolled
        let bytes = ((runs[i] >> vec4(2u)) & vec4(0x20202020u)) | (runs[i] & vec4(0x1f1f1f1fu));
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            put_codes(4u * at.row + lane, 4u * (at.column + i), vec4(bytes[lane]));
        }
    }
}
