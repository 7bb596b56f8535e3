// Each chunk's sum of squares. An element of 2⁶⁴ or more, or not finite, makes it infinite with no arithmetic.
//
// Imports: list, tally, team/team
// Host: THREADS, ITEMS, grads, squares

fn run(workgroup: u32) {
    let chunk = enter_chunk(workgroup);
    var sums = vec3f();
    for (var item = 0u; item < ITEMS; item++) {
        let g = load_grads(0u, chunk.column + (item * THREADS + thread) * 4u);
        let overflows = magnitude_bits(g) >= vec4(bitcast<u32>(0x1p64f));
        let tame = select(g, ZEROS, overflows);
        sums += vec3(dot(tame, tame), f32(any(overflows)), f32(any(are_nans(g))));
    }
    sums = team_sums(sums);
    if thread == 0u { set_squares(0u, chunk.number, value_of(sums)); }
}
