// For many rows. A workgroup owns 64 × 64 results and a thread 4 × 4 of them. The operands pass through workgroup
// memory a cell at a time, and each thread brings one quad of either. Limited by arithmetic.
//
// Imports: ops/fp6_gemm, ops/product
// Host: ONLY_BEYOND_F16, p.k, p.n, x

const SIDE = 64u;
// Quad i of a row lies at i * SIDE + row. The weight's rows are ordered by their place in a band, so that
// neighbouring threads read neighbouring quads.
var<workgroup> x_tile: array<vec4f, 4u * SIDE>;
var<workgroup> weight_tile: array<vec4f, 4u * SIDE>;
var<workgroup> has_found: u32;

// Whether some block scale of the tile's rows makes weights that f16 lacks. One of 0 adds nothing to a sum in f16.
fn is_beyond_f16(band: u32) -> bool {
    var found = false;
    // Iterations: div_ceil(p.k, 512u)
    for (var block = thread % 16u; block * 32u < p.k && has_scales_at(band, block); block += 16u) {
        let bytes = scales_of(band, block);
        found |= any((bytes > vec4(GREATEST_F16_SCALE)) | ((bytes < vec4(LEAST_F16_SCALE)) & (bytes > vec4(0u))));
    }
    if thread == 0u { has_found = 0u; }
    workgroupBarrier();
    if found { has_found = 1u; }
    return workgroupUniformLoad(&has_found) == 1u;
}

fn run(workgroup: u32) {
    let top = workgroup / div_ceil(p.n, SIDE) * SIDE;
    let first_band = workgroup % div_ceil(p.n, SIDE) * (SIDE / 4u);
    if ONLY_BEYOND_F16 {
        if !is_beyond_f16(first_band + thread / 16u) { return; }
    }
    let own_row = thread / 16u * 4u;
    let own_band = thread % 16u;
    var sums: array<vec4f, 4>;
    // Iterations: div_ceil(p.k, 16u)
    for (var cell = 0u; cell * 16u < p.k; cell++) {
        x_tile[thread % 4u * SIDE + thread / 4u] = load_x(top + thread / 4u, cell * 16u + thread % 4u * 4u);
        let runs = runs_of(first_band + own_band, cell);
        let is_odd = (thread & SIDE) != 0u;
        let rows = select(select(runs[0], runs[1], is_odd), select(runs[2], runs[3], is_odd), thread >= 2u * SIDE);
        weight_tile[thread] = decode(rows[thread / 16u % 4u]) * CORRECTION;
        let factors = factors_in(scale_word_of(first_band + own_band, cell));
        workgroupBarrier();

        var cell_sums: array<vec4f, 4>;
        for (var r = 0u; r < 4u; r++) {
            cell_sums[r] = start_of_cell(sums[r]);
        }
        for (var i = 0u; i < 4u; i++) {
            let at = i * SIDE + own_band;
            let weights = mat4x4(weight_tile[at], weight_tile[at + 16u], weight_tile[at + 32u], weight_tile[at + 48u]);
            for (var r = 0u; r < 4u; r++) {
                cell_sums[r] += x_tile[i * SIDE + own_row + r] * weights;
            }
        }
        for (var r = 0u; r < 4u; r++) {
            sums[r] = after_cell(sums[r], cell_sums[r], factors);
        }
        workgroupBarrier();
    }
    for (var r = 0u; r < 4u; r++) {
        finish_quad(top + own_row + r, (first_band + own_band) * 4u, sums[r]);
    }
}
