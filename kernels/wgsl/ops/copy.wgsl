// Copies, casts or fills. The host has made the innermost run that is dense on both sides a row, perhaps of one
// element, and left RANK outer dimensions. Limited by memory bandwidth where rows are long.

// Where a row starts in the source and in the destination.
fn offsets_of(row: u32) -> vec2u {
    var rest = row;
    var offsets = vec2u();
    for (var d = 0u; d < RANK; d++) { // unrolled
        let axis = p.axes[d];
        offsets += rest % axis.x * axis.yz;
        rest /= axis.x;
    }
    return offsets;
}

fn run(workgroup: u32) {
    var quads: array<vec4u, TURNS>;
    var dst_starts: array<u32, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let place = place_of(workgroup, turn);
        let offsets = offsets_of(place.row);
        src.start = p.src.start + offsets.x;
        dst_starts[turn] = p.dst.start + offsets.y;
        quads[turn] = fetch_src(0u, place.column);
    }
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        let place = place_of(workgroup, turn);
        dst.start = dst_starts[turn];
        if place.row < p.rows { put_dst(0u, place.column, converted(quads[turn])); }
    }
}
