// The high half of an f32.
//
// Imports: prelude

fn unpack_bf16(words: vec4u) -> vec4f {
    return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}

// The high halves are `x` to nearest even. A quiet NaN of either sign is first made one that cannot carry. The choice
// between two sums spares the integer unit, which limits the norms: 10% on an H200 against adding the odd bit.
fn nudge_to_bf16(x: vec4f) -> vec4u {
    let positive_nans_tamed = bitcast<vec4u>(min(bitcast<vec4i>(to_bits(x)), vec4(i32(NAN_BITS))));
    let bits = min(positive_nans_tamed, vec4(SIGN_BIT | NAN_BITS));
    return select(bits + 0x7fffu, bits + 0x8000u, (bits & vec4(0x10000u)) != vec4(0u));
}

fn pack_bf16(x: vec4f) -> vec4u {
    let bits = nudge_to_bf16(x);
    return vec4((bits.xz >> vec2(16u)) | (bits.yw & vec2(0xffff0000u)), 0u, 0u);
}

fn round_bf16(x: vec4f) -> vec4f { return bitcast<vec4f>(nudge_to_bf16(x) & vec4(0xffff0000u)); }
