// A thread quantizes a block of 32 weights: its largest magnitude, then its codes.
//
// Imports: fault, grid, ops/fp6_encode
// Host: MANTISSA_BITS, NON_FINITE_WEIGHT, p.carry, p.first_row, block_scales, weight

const EMAX = select(2u, 4u, MANTISSA_BITS == 2u);

fn run(workgroup: u32) {
    let at = place_of(workgroup, 0u);
    let block = at.column / 4u;
    if at.row >= block_scales.rows || block >= block_scales.width { return; }
    let end = min(32u * block + 32u, weight.width);
    var sizes = vec4u();
    // Iterations: 8
    for (var column = 32u * block; column < end; column += 4u) {
        sizes = max(sizes, magnitude_bits(load_weight(at.row, column)));
    }
    let top = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    if top >= INFINITY_BITS { report(NON_FINITE_WEIGHT, p.first_row + at.row, vec2u(), 0u); }
    let scale = max((top + p.carry) >> 23u, EMAX) - EMAX;
    set_bits_block_scales(at.row, block, scale);
    // Iterations: 8
    for (var column = 32u * block; column < end; column += 4u) {
        encode_quad(at.row, column, max(scale << 23u, MIN_NORMAL_BITS / 2u));
    }
}
