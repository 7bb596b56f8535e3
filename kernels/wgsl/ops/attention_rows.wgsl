// The rows of attention. A dispatch has some groups of heads that share their keys, and numbers the queries of each
// through its heads first. Scores are kept in base 2.
//
// Imports: prelude
// Host: p.after, p.before, p.group, p.keys, p.kv_heads, p.queries, p.ranges_stride, key_ranges

// Stands for a score of −∞.
const HIDDEN = -F32_MAX;

// Where a row starts in a tensor with these strides of batch, head and position.
fn start_in(strides: vec4u, unit: u32, head: u32, position: u32) -> u32 {
    return dot(strides.xyz, vec3(unit / p.kv_heads, head, position));
}

fn start_of_key(strides: vec4u, unit: u32, key: u32) -> u32 { return start_in(strides, unit, unit % p.kv_heads, key); }
fn head_of(unit: u32, row: u32) -> u32 { return unit % p.kv_heads * p.group + row % p.group; }
fn start_of_query(strides: vec4u, unit: u32, row: u32) -> u32 {
    return start_in(strides, unit, head_of(unit, row), row / p.group);
}

// The first key that a row sees, and the one after its last.
fn visible(unit: u32, row: u32) -> vec2u {
    let query = row / p.group;
    if query >= p.queries { return vec2u(); }
    let position = i32(query + p.keys) - i32(p.queries);
    var ends = vec2(position - i32(p.before), position + i32(p.after) + 1);
    if HAS_KEY_RANGES {
        let at = unit / p.kv_heads * p.ranges_stride + 2u * query;
        let given = bitcast<vec2i>(vec2(bits_key_ranges(0u, at), bits_key_ranges(0u, at + 1u)));
        ends = vec2(max(ends.x, given.x), min(ends.y, given.y));
    }
    return vec2u(clamp(ends, vec2(0), vec2(i32(p.keys))));
}
