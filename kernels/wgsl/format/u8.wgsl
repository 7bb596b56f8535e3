// Bytes, as the whole numbers from 0 to 255.

fn unpack_u8(words: vec4u) -> vec4f { return vec4f((vec4(words.x) >> vec4u(0, 8, 16, 24)) & vec4(0xffu)); }

fn pack_u8(x: vec4f) -> vec4u {
    let bytes = vec4u(x) << vec4u(0, 8, 16, 24);
    return vec4(bytes.x | bytes.y | bytes.z | bytes.w, 0u, 0u, 0u);
}

fn round_u8(x: vec4f) -> vec4f { return x; }
