// Copies, casts or fills. The host has made the innermost run that is dense on both sides a row, perhaps of one
// element, and left RANK outer dimensions. Limited by memory bandwidth where rows are long.
//
// Imports: grid
// Host: RANK, ITEMS, p.axes, p.rows, dst, src
// Importer: fn converted(words: vec4u) -> vec4u

// Where a row starts in the source and in the destination.
fn offsets_of(row: u32) -> vec2u {
    var rest = row;
    var offsets = vec2u();
    for (var d = 0u; d < RANK; d++) {
        let axis = p.axes[d];
        offsets += rest % axis.x * axis.yz;
        rest /= axis.x;
    }
    return offsets;
}

fn run(workgroup: u32) {
    var quads: array<vec4u, ITEMS>;
    var dst_starts: array<u32, ITEMS>;
    for (var item = 0u; item < ITEMS; item++) {
        let place = place_of(workgroup, item);
        let offsets = offsets_of(place.row);
        src.start = p.src.start + offsets.x;
        dst_starts[item] = p.dst.start + offsets.y;
        quads[item] = fetch_src(0u, place.column);
    }
    for (var item = 0u; item < ITEMS; item++) {
        let place = place_of(workgroup, item);
        dst.start = dst_starts[item];
        if place.row < p.rows { put_dst(0u, place.column, converted(quads[item])); }
    }
}
