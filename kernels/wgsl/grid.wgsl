// For work on each quad of a matrix by itself. A thread takes ITEMS of them, and fetches all before it unpacks any.
//
// Imports: prelude
// Host: IS_ONE_ROW, THREADS, ITEMS, p.quads_in_row

struct Place {
    row: u32,
    column: u32,
}

// Past the end, a place lies outside every tensor.
fn place_of(workgroup: u32, item: u32) -> Place {
    let quad = (workgroup * ITEMS + item) * THREADS + thread;
    if IS_ONE_ROW { return Place(0u, quad * 4u); }
    return Place(quad / p.quads_in_row, quad % p.quads_in_row * 4u);
}
