// What every matrix product shares. The op's `finish` takes one sum.

fn finish_quad(row: u32, column: u32, sums: vec4f) {
    for (var lane = 0u; lane < 4u; lane++) {
        if row < p.m && column + lane < p.n { finish(row, column + lane, sums[lane]); }
    }
}
