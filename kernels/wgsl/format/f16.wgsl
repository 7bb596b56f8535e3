// WGSL leaves the direction of a conversion to f16 and its overflow to the adapter, so this works on bits.
//
// Imports: prelude, format/shorten
// Host: WIDENS_F16_EXACTLY

// An adapter's own conversion may lose subnormals and infinities, so it serves only where `probe.wgsl` finds it exact.
fn unpack_f16(words: vec4u) -> vec4f {
    if WIDENS_F16_EXACTLY { return vec4(unpack2x16float(words.x), unpack2x16float(words.y)); }
    let halves = vec4(words.x, words.x >> 16u, words.y, words.y >> 16u);
    let magnitude = halves & vec4(0x7fffu);
    let rebias = select(vec4(112u << 23u), vec4(224u << 23u), magnitude >= vec4(0x7c00u));
    let subnormal = bitcast<vec4u>(vec4f(magnitude) * 0x1p-24f);
    let bits = select((magnitude << vec4(13u)) + rebias, subnormal, magnitude < vec4(0x400u));
    return bitcast<vec4f>(bits | ((halves << vec4(16u)) & vec4(SIGN_BIT)));
}

fn pack_f16(x: vec4f) -> vec4u {
    let magnitude = magnitude_bits(x);
    let number = min(shorten(magnitude, 10u, 15u), vec4(0x7c00u));
    let signs = (bitcast<vec4u>(x) >> vec4(16u)) & vec4(0x8000u);
    let halves = signs | select(number, vec4(0x7e00u), magnitude > vec4(INFINITY_BITS));
    return vec4(halves.xz | (halves.yw << vec2(16u)), 0u, 0u);
}

fn round_f16(x: vec4f) -> vec4f { return unpack_f16(pack_f16(x)); }
