// Each format converts between the words of a quad, as they lie in memory, and its values.

fn unpack_f32(words: vec4u) -> vec4f { return bitcast<vec4f>(words); }
fn pack_f32(x: vec4f) -> vec4u { return bitcast<vec4u>(x); }
fn round_f32(x: vec4f) -> vec4f { return x; }
