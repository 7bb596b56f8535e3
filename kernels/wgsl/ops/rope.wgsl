// A thread turns four pairs of one head: (a, b) → (a·cos − b·sin, b·cos + a·sin). `x` and `y` are the turned lanes of
// a head, as two rows, or as one if the pairs are INTERLEAVED. With BY_LANE, so are the tables.
// Limited by memory bandwidth.
//
// Imports: grid
// Host: BY_LANE, INTERLEAVED, p.axes, p.direction, p.heads, p.table_strides, cosines, sines, x, y

// The first and the second lanes of four pairs, from two quads as they lie.
fn paired(low: vec4f, high: vec4f) -> mat2x4f {
    if INTERLEAVED { return mat2x4(vec4(low.xz, high.xz), vec4(low.yw, high.yw)); }
    return mat2x4(low, high);
}

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    if at.row >= p.heads { return; }
    var rest = at.row;
    for (var d = 0u; d < 3u; d++) {
        let position = rest % p.axes[d].x;
        rest /= p.axes[d].x;
        x.start += position * p.axes[d].y;
        y.start += position * p.axes[d].z;
        cosines.start += position * p.table_strides[d].x;
        sines.start += position * p.table_strides[d].y;
    }
    let low = select(at.column, 2u * at.column, INTERLEAVED);
    let high = select(vec2(1u, low), vec2(0u, low + 4u), INTERLEAVED);
    var c: mat2x4f;
    var s: mat2x4f;
    if BY_LANE {
        c = paired(load_cosines(0u, low), load_cosines(high.x, high.y));
        s = paired(load_sines(0u, low), load_sines(high.x, high.y));
        // The gradient takes the transposed matrix, in which the sines change places.
        if p.direction < 0.0 { s = mat2x4(s[1], s[0]); }
    } else {
        let entries = mat2x4(load_cosines(0u, at.column), load_sines(0u, at.column));
        c = mat2x4(entries[0], entries[0]);
        s = mat2x4(entries[1], entries[1]);
    }
    let given = paired(load_x(0u, low), load_x(high.x, high.y));
    let first = given[0] * c[0] - given[1] * (p.direction * s[0]);
    let second = given[1] * c[1] + given[0] * (p.direction * s[1]);
    store_y(0u, low, select(first, vec4(first.x, second.x, first.y, second.y), INTERLEAVED));
    store_y(high.x, high.y, select(second, vec4(first.z, second.z, first.w, second.w), INTERLEAVED));
}
