// A few rows times the transpose of `b`, whose rows run along the sum. A team owns four rows of `b` and ROWS of `a`.
// Limited by memory bandwidth.
//
// Imports: team/team, ops/gemm, ops/product
// Host: ROWS, TEAM, p.k, p.row_runs, a, b

fn run(workgroup: u32) {
    let top = workgroup % p.row_runs * ROWS;
    let n = team_number(workgroup / p.row_runs) * 4u;
    var sums: array<vec4f, ROWS>;
    for (var first = member() * 4u; first < p.k; first += TEAM * 8u) {
        var of_b: array<array<vec4u, 4>, 2>;
        var of_a: array<array<vec4u, ROWS>, 2>;
        for (var item = 0u; item < 2u; item++) {
            let k = first + item * TEAM * 4u;
            of_b[item] = array(fetch_b(n, k), fetch_b(n + 1u, k), fetch_b(n + 2u, k), fetch_b(n + 3u, k));
            for (var r = 0u; r < ROWS; r++) {
                of_a[item][r] = fetch_a(top + r, k);
            }
        }
        for (var item = 0u; item < 2u; item++) {
            let w = of_b[item];
            let weights = mat4x4(unpack_as_b(w[0]), unpack_as_b(w[1]), unpack_as_b(w[2]), unpack_as_b(w[3]));
            for (var r = 0u; r < ROWS; r++) {
                sums[r] += unpack_as_a(of_a[item][r]) * weights;
            }
        }
    }
    for (var r = 0u; r < ROWS; r++) {
        let total = vec4(team_sums(sums[r].xyz), team_sum(sums[r].w));
        if member() == 0u { finish_quad(top + r, n, total); }
    }
}
