// WGSL leaves the direction of a conversion to f16 and its overflow to the adapter, so this works on bits.

fn pack_f16(x: vec4f) -> vec4u {
    let magnitude = magnitude_bits(x);
    let number = min(shorten(magnitude, 10u, 15u), vec4(0x7c00u));
    let signs = (bitcast<vec4u>(x) >> vec4(16u)) & vec4(0x8000u);
    let halves = signs | select(number, vec4(0x7e00u), magnitude > vec4(INFINITY_BITS));
    return vec4(halves.xz | (halves.yw << vec2(16u)), 0u, 0u);
}

fn round_f16(x: vec4f) -> vec4f { return unpack_f16(pack_f16(x)); }
