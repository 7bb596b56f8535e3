// A few rows times the transpose of `b`, whose rows run along the sum. A team owns four rows of `b` and ROWS of `a`.
// Limited by memory bandwidth.

fn run(workgroup: u32) {
    let top = workgroup % p.row_runs * ROWS;
    let n = team_number(workgroup / p.row_runs) * 4u;
    var sums: array<vec4f, ROWS>;
    for (var first = member() * 4u; first < p.k; first += TEAM * 8u) {
        for (var turn = 0u; turn < 2u; turn++) { // unrolled
            let k = first + turn * TEAM * 4u;
            let weights = mat4x4(load_b(n, k), load_b(n + 1u, k), load_b(n + 2u, k), load_b(n + 3u, k));
            for (var r = 0u; r < ROWS; r++) { // unrolled
                sums[r] += load_a(top + r, k) * weights;
            }
        }
    }
    for (var r = 0u; r < ROWS; r++) { // unrolled
        let total = vec4(team_sums(sums[r].xyz), team_sum(sums[r].w));
        if member() == 0u { finish_quad(top + r, n, total); }
    }
}
