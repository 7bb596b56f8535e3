// A thread turns four pairs of one head: (a, b) → (a·cos − b·sin, b·cos + a·sin). `x` and `y` are the turned lanes of
// a head, as two rows, or as one if the pairs are INTERLEAVED. Limited by memory bandwidth.
//
// Imports: grid
// Host: INTERLEAVED, p.axes, p.direction, p.heads, p.table_strides, cosines, sines, x, y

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
    let c = load_cosines(0u, at.column);
    let s = p.direction * load_sines(0u, at.column);
    if INTERLEAVED {
        let low = load_x(0u, 2u * at.column);
        let high = load_x(0u, 2u * at.column + 4u);
        let a = vec4(low.xz, high.xz);
        let b = vec4(low.yw, high.yw);
        let first = a * c - b * s;
        let second = b * c + a * s;
        store_y(0u, 2u * at.column, vec4(first.x, second.x, first.y, second.y));
        store_y(0u, 2u * at.column + 4u, vec4(first.z, second.z, first.w, second.w));
    } else {
        let a = load_x(0u, at.column);
        let b = load_x(1u, at.column);
        store_y(0u, at.column, a * c - b * s);
        store_y(1u, at.column, b * c + a * s);
    }
}
