// For a few rows. A team owns a band of four rows of the weight and ROWS of `x`, and a member decodes a cell at a
// time in registers, while the next is on its way. Limited by the integer unit, or with e3m2 by memory bandwidth.
//
// Imports: team/team, ops/fp6_gemm, ops/product
// Host: ROWS, TEAM, p.k, p.row_runs, x

fn run(workgroup: u32) {
    let top = workgroup % p.row_runs * ROWS;
    let band = team_number(workgroup / p.row_runs);
    var sums: array<vec4f, ROWS>;
    var words = words_of(band, member());
    var scale_word = scale_word_of(band, member());
    // Iterations: div_ceil(p.k, 16u * TEAM)
    for (var cell = member(); cell * 16u < p.k; cell += TEAM) {
        // A driver moves no instruction across the branch around a load, so all loads come before any use.
        var of_x: array<array<vec4u, 4>, ROWS>;
        for (var r = 0u; r < ROWS; r++) {
            for (var i = 0u; i < 4u; i++) {
                of_x[r][i] = fetch_x(top + r, cell * 16u + i * 4u);
            }
        }
        let runs = runs_in(words[0], words[1], words[2]);
        let factors = factors_in(scale_word);
        words = words_of(band, cell + TEAM);
        scale_word = scale_word_of(band, cell + TEAM);
        var cell_sums: array<vec4f, ROWS>;
        for (var r = 0u; r < ROWS; r++) {
            cell_sums[r] = start_of_cell(sums[r]);
        }
        for (var i = 0u; i < 4u; i++) {
            let weights = mat4x4(decode(runs[i].x), decode(runs[i].y), decode(runs[i].z), decode(runs[i].w));
            for (var r = 0u; r < ROWS; r++) {
                cell_sums[r] += unpack_as_x(of_x[r][i]) * weights;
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
