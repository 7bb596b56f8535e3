// For a few rows. A team owns a band of four rows of the weight and ROWS of `x`, and a member decodes a cell at a
// time in registers. Limited by memory bandwidth.
//
// Imports: team/team, ops/fp6_gemm, ops/product
// Host: ROWS, TEAM, p.k, p.row_runs, x

fn run(workgroup: u32) {
    let top = workgroup % p.row_runs * ROWS;
    let band = team_number(workgroup / p.row_runs);
    var sums: array<vec4f, ROWS>;
    // Iterations: div_ceil(p.k, 16u * TEAM)
    for (var cell = member(); cell * 16u < p.k; cell += TEAM) {
        let runs = runs_of(band, cell);
        let factors = factors_of(band, cell);
        var cell_sums: array<vec4f, ROWS>;
        for (var r = 0u; r < ROWS; r++) {
            cell_sums[r] = start_of_cell(sums[r]);
        }
        for (var i = 0u; i < 4u; i++) {
            let weights = mat4x4(decode(runs[i].x), decode(runs[i].y), decode(runs[i].z), decode(runs[i].w));
            for (var r = 0u; r < ROWS; r++) {
                cell_sums[r] += load_x(top + r, cell * 16u + i * 4u) * weights;
            }
        }
        for (var r = 0u; r < ROWS; r++) {
            sums[r] = after_cell(sums[r], cell_sums[r], factors);
        }
    }
    for (var r = 0u; r < ROWS; r++) {
        let total = vec4(team_sums(sums[r].xyz), team_sum(sums[r].w));
        if member() == 0u { finish_quad(top + r, band * 4u, total * CORRECTION); }
    }
}
