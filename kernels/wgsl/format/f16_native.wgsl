// For adapters on which `probe.wgsl` finds this exact.
fn unpack_f16(words: vec4u) -> vec4f { return vec4(unpack2x16float(words.x), unpack2x16float(words.y)); }
