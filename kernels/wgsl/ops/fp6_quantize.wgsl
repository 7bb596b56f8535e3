// A workgroup quantizes a row: its largest magnitude, then its codes. Spans count columns.
//
// Imports: fault, spans, ops/fp6_encode
// Host: BAD_SCALE, NON_FINITE_WEIGHT, SCALES_ARE_GIVEN, THREADS
// Host: p.first_row, p.spans, p.stage
// Host: scales, span_parts, weight

var<workgroup> largest: atomic<u32>;

fn run(workgroup: u32) {
    let row = enter_span(workgroup);
    let first = span_start() + thread * 4u;
    if thread == 0u { atomicStore(&largest, 0u); }
    workgroupBarrier();
    var own = vec4u();
    // Iterations: div_ceil(p.span_len, THREADS * 4u)
    for (var column = first; column < span_end(weight.width, p.stage == 0u); column += THREADS * 4u) {
        own = max(own, magnitude_bits(load_weight(row, column)));
    }
    if IS_CUT && p.stage == LAST_STAGE {
        for (var other = thread; other < p.spans; other += THREADS) {
            own.x = max(own.x, bits_span_parts(part_of(row, other), 0u));
        }
    }
    atomicMax(&largest, max(max(own.x, own.y), max(own.z, own.w)));
    workgroupBarrier();
    let top = atomicLoad(&largest);
    if IS_CUT && p.stage == 0u && thread == 0u { set_bits_span_parts(part_of(row, span), 0u, top); }
    var scale = select(max(divide(top, FP6_MAX_BITS), MIN_NORMAL_BITS), bitcast<u32>(1.0f), top == 0u);
    if SCALES_ARE_GIVEN { scale = bits_scales(row, 0u); }
    if thread == 0u && speaks_for_row() {
        if !SCALES_ARE_GIVEN { set_bits_scales(row, 0u, scale); }
        if top >= INFINITY_BITS {
            report(NON_FINITE_WEIGHT, p.first_row + row, vec2u(), 0u);
        } else if scale == 0u || scale >= INFINITY_BITS {
            report(BAD_SCALE, p.first_row + row, vec2u(), 0u);
        }
    }

    // Iterations: div_ceil(p.span_len, THREADS * 4u)
    for (var column = first; column < span_end(weight.width, p.stage == LAST_STAGE); column += THREADS * 4u) {
        encode_quad(row, column, scale);
    }
}
