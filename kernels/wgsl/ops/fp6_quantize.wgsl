// A workgroup quantizes a row: its largest magnitude, then its codes.

var<workgroup> largest: atomic<u32>;

fn run(row: u32) {
    if thread == 0u { atomicStore(&largest, 0u); }
    workgroupBarrier();
    var own = vec4u();
    for (var column = thread * 4u; column < weight.width; column += THREADS * 4u) {
        own = max(own, magnitude_bits(load_weight(row, column)));
    }
    atomicMax(&largest, max(max(own.x, own.y), max(own.z, own.w)));
    workgroupBarrier();
    let top = atomicLoad(&largest);
    var scale = select(max(divide(top, FP6_MAX_BITS), MIN_NORMAL_BITS), bitcast<u32>(1.0f), top == 0u);
    if SCALES_ARE_GIVEN { scale = bits_scales(row, 0u); }
    if thread == 0u {
        if !SCALES_ARE_GIVEN { set_bits_scales(row, 0u, scale); }
        if top >= INFINITY_BITS {
            report(NON_FINITE_WEIGHT, p.first_row + row, vec2u(), 0u);
        } else if scale == 0u || scale >= INFINITY_BITS {
            report(BAD_SCALE, p.first_row + row, vec2u(), 0u);
        }
    }

    for (var column = thread * 4u; column < weight.width; column += THREADS * 4u) {
        encode_quad(row, column, scale);
    }
}
