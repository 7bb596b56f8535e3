// For adapters whose own conversion may lose subnormals and infinities, as WGSL allows.
fn unpack_f16(words: vec4u) -> vec4f {
    let halves = vec4(words.x, words.x >> 16u, words.y, words.y >> 16u);
    let magnitude = halves & vec4(0x7fffu);
    let rebias = select(vec4(112u << 23u), vec4(224u << 23u), magnitude >= vec4(0x7c00u));
    let subnormal = bitcast<vec4u>(vec4f(magnitude) * 0x1p-24f);
    let bits = select((magnitude << vec4(13u)) + rebias, subnormal, magnitude < vec4(0x400u));
    return bitcast<vec4f>(bits | ((halves << vec4(16u)) & vec4(SIGN_BIT)));
}
