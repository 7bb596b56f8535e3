// A few rows times `b`, whose rows run across the sum. A workgroup owns a strip of columns and ROWS of `a`, and its
// threads share the terms. Limited by memory bandwidth.
//
// Imports: team/columns, ops/gemm, ops/product
// Host: ROWS, p.k, p.row_runs, a, b

fn run(workgroup: u32) {
    let top = workgroup % p.row_runs * ROWS;
    let n = own_column(workgroup / p.row_runs);
    var sums: array<vec4f, ROWS>;
    for (var first = own_share() * 4u; first < p.k; first += SHARES * 8u) {
        for (var item = 0u; item < 2u; item++) {
            let k = first + item * SHARES * 4u;
            let weights = mat4x4(load_b(k, n), load_b(k + 1u, n), load_b(k + 2u, n), load_b(k + 3u, n));
            for (var r = 0u; r < ROWS; r++) {
                sums[r] += weights * load_a(top + r, k);
            }
        }
    }
    for (var r = 0u; r < ROWS; r++) {
        let total = reduce_shares(sums[r], false);
        if own_share() == 0u { finish_quad(top + r, n, total); }
    }
}
