// The grouped products. A workgroup walks the groups to find its tile. The matrices that there is one of for each group,
// `c` with OUTER and otherwise `b`, may be too large to bind, so a dispatch has a run of the groups. In a product, the
// rows after the last group are one more, with no terms.
//
// Imports: fault, ops/tile_product
// Host: OUTER, THREADS, p.column_stride, p.first, p.group_stride, p.k, p.kind, p.len, p.m, p.n, p.row_stride, p.rows
// Host: a, a_rows, b, b_rows, bias, c, ends

// The workgroup's group, the start and end of its rows, and the top of the tile.
var<workgroup> found: vec4u;
var<private> own: vec4u;

fn in_group(row: u32, column: u32) -> u32 {
    return (own.x - p.first) * p.group_stride + row * p.row_stride + column * p.column_stride;
}

fn a_at(row: u32, term: u32) -> f32 {
    var at = select(vec2(row, term), vec2(own.y + term, row), OUTER);
    if HAS_A_ROWS { at.x = bits_a_rows(at.x, 0u); }
    if at.x >= a.rows { return 0.0; }
    return get_a(at.x, at.y);
}

fn b_at(term: u32, column: u32) -> f32 {
    if !OUTER { return get_b(0u, in_group(term, column)); }
    var row = own.y + term;
    if HAS_B_ROWS { row = bits_b_rows(row, 0u); }
    if row >= b.rows { return 0.0; }
    return get_b(row, column);
}

// The tile that is `down` tiles into the dispatch's groups, or no group if there is none.
fn find(down: u32) -> vec4u {
    var rest = down;
    var start = 0u;
    // Iterations: ends.rows + 1u
    for (var group = 0u; group < p.first + p.len; group++) {
        var end = p.rows;
        if group < ends.rows { end = clamp(u32(max(bitcast<i32>(bits_ends(group, 0u)), 0)), start, p.rows); }
        let tiles = select(0u, div_ceil(select(end - start, p.m, OUTER), SIDE), group >= p.first);
        if rest < tiles { return vec4(group, start, end, select(start, 0u, OUTER) + rest * SIDE); }
        rest -= tiles;
        start = end;
    }
    return vec4(~0u, 0u, 0u, 0u);
}

fn check_ends() {
    // Iterations: ends.rows / THREADS + 1u
    for (var group = thread; group < ends.rows; group += THREADS) {
        let end = bitcast<i32>(bits_ends(group, 0u));
        if u32(end) > p.rows || end < bitcast<i32>(bits_ends(max(group, 1u) - 1u, 0u)) {
            report(p.kind, group, vec2(u32(end), u32(end >> 31u)), p.rows + 1u);
        }
    }
}

fn run(workgroup: u32) {
    if workgroup == 0u { check_ends(); }
    if thread == 0u { found = find(workgroup / div_ceil(p.n, SIDE)); }
    own = workgroupUniformLoad(&found);
    let left = workgroup % div_ceil(p.n, SIDE) * SIDE;
    let is_group = own.x < ends.rows;
    let bottom = select(own.z, p.m, OUTER);
    let sums = multiply_tile(own.w, bottom, left, select(select(0u, p.k, is_group), own.z - own.y, OUTER));
    for (var r = 0u; r < 4u; r++) {
        for (var lane = 0u; lane < 4u; lane++) {
            let at = vec2(own.w + r, left + lane) + own_corner();
            var sum = sums[r][lane];
            if at.x < bottom && at.y < p.n {
                if HAS_BIAS && is_group { sum += get_bias(own.x, at.y); }
                let place = select(at, vec2(0u, in_group(at.x, at.y)), OUTER);
                set_c(place.x, place.y, sum);
            }
        }
    }
}
