// Rotates the new rows of `x` into `y`: at their positions with IS_CACHE, and otherwise in their own places. A thread
// takes a pair of lanes. Lanes that are not turned are paired with their neighbours.
//
// Imports: prelude
// Host: INTERLEAVED, IS_CACHE, THREADS, p.dim, p.heads, p.items, p.limit, p.pairs, p.strides, p.tokens, cosines
// Host: lengths, sines, x, y

fn run(workgroup: u32) {
    let item = workgroup * THREADS + thread;
    if item >= p.items { return; }
    let across = div_ceil(p.dim, 2u);
    let pair = item % across;
    var at = vec3(item / across / p.heads / p.tokens, item / across % p.heads, item / across / p.heads % p.tokens);
    let length = bits_lengths(at.x, 0u);
    let has_room = length < p.limit;
    if IS_CACHE && !has_room { return; }
    let position = length + at.z;
    let is_turned = pair < p.pairs;
    let lanes = select(vec2(2u * pair, 2u * pair + 1u), vec2(pair, pair + p.pairs), is_turned && !INTERLEAVED);
    let source = dot(at, p.strides[0].xyz);
    var values = vec2(get_x(0u, source + lanes.x), get_x(0u, source + min(lanes.y, p.dim - 1u)));
    if HAS_COSINES && is_turned && has_room {
        values = values * get_cosines(position, pair) + vec2(-values.y, values.x) * get_sines(position, pair);
    }
    if !has_room { values = vec2f(); }
    if IS_CACHE { at.z = position; }
    set_y(0u, dot(at, p.strides[1].xyz) + lanes.x, values.x);
    if lanes.y < p.dim { set_y(0u, dot(at, p.strides[1].xyz) + lanes.y, values.y); }
}
