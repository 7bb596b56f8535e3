// Rotates the new rows of `q` into `q_out`, and puts those of `k`, rotated, and of `v` at their positions in the caches.
// A thread takes a pair of lanes of one of their heads. Lanes that are not turned are paired with their neighbours.
// The first workgroups may make the ranges instead.
//
// Imports: ops/kv_ranges
// Host: INTERLEAVED, THREADS, p.dim, p.end_of_k, p.end_of_q, p.first_sequence, p.heads, p.items, p.pairs, p.rangers
// Host: p.strides, cosines, k, k_cache, q, q_out, sines, v, v_cache

const QUERIES = 0u;
const KEYS = 1u;
const VALUES = 2u;

fn source_at(kind: u32, at: u32) -> f32 {
    if kind == QUERIES { return get_q(0u, at); }
    if kind == KEYS { return get_k(0u, at); }
    return get_v(0u, at);
}

fn deliver(kind: u32, at: u32, value: f32) {
    if kind == QUERIES { set_q_out(0u, at, value); }
    if kind == KEYS { set_k_cache(0u, at, value); }
    if kind == VALUES { set_v_cache(0u, at, value); }
}

fn run(workgroup: u32) {
    if workgroup < p.rangers {
        make_ranges(workgroup);
        return;
    }
    let item = (workgroup - p.rangers) * THREADS + thread;
    if item >= p.items { return; }
    let across = div_ceil(p.dim, 2u);
    let pair = item % across;
    var at = vec3(item / across / p.heads / p.tokens, item / across % p.heads, item / across / p.heads % p.tokens);
    let kind = u32(at.y >= p.end_of_q) + u32(at.y >= p.end_of_k);
    at.y -= vec3(0u, p.end_of_q, p.end_of_k)[kind];
    let length = bits_lengths(p.first_sequence + at.x, 0u);
    let has_room = length < p.limit;
    if kind != QUERIES && !has_room { return; }
    let position = length + at.z;
    let is_turned = pair < p.pairs;
    let lanes = select(vec2(2u * pair, 2u * pair + 1u), vec2(pair, pair + p.pairs), is_turned && !INTERLEAVED);
    let source = dot(at, p.strides[2u * kind].xyz);
    var values = vec2(source_at(kind, source + lanes.x), source_at(kind, source + min(lanes.y, p.dim - 1u)));
    if HAS_COSINES && is_turned && has_room && kind != VALUES {
        values = values * get_cosines(position, pair) + vec2(-values.y, values.x) * get_sines(position, pair);
    }
    if !has_room { values = vec2f(); }
    if kind != QUERIES { at.z = position; }
    let start = dot(at, p.strides[2u * kind + 1u].xyz);
    deliver(kind, start + lanes.x, values.x);
    if lanes.y < p.dim { deliver(kind, start + lanes.y, values.y); }
}
