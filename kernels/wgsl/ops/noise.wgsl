// The hash of kernary's `rounding_noise`, and of `sample`.

const GOLDEN = 0x9e3779b9u;

fn scramble(words: vec4u) -> vec4u {
    var x = (words ^ (words >> vec4(16u))) * 0x85ebca6bu;
    x = (x ^ (x >> vec4(13u))) * 0xc2b2ae35u;
    return x ^ (x >> vec4(16u));
}

fn extend_key(key: u32, word: u32) -> u32 { return scramble(vec4((key + GOLDEN) ^ word)).x; }
