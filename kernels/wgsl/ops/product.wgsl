// What every matrix product shares. The op's `finish` takes one sum. A long sum comes in runs of terms, a dispatch
// each, which hand it on in f32.
//
// Host: p.is_first, p.is_last, p.m, p.n, carried
// Importer: fn finish(row: u32, column: u32, sum: f32)

fn finish_quad(row: u32, column: u32, sums: vec4f) {
    for (var lane = 0u; lane < 4u; lane++) {
        if row >= p.m || column + lane >= p.n { continue; }
        var sum = sums[lane];
        if HAS_CARRIED && p.is_first == 0u { sum += get_carried(row, column + lane); }
        if HAS_CARRIED && p.is_last == 0u {
            set_carried(row, column + lane, sum);
        } else {
            finish(row, column + lane, sum);
        }
    }
}
