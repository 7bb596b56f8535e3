// What a step works out once from values that live on the device: the columns of `coefficients`. The first row
// is for the call's count of steps, and there is one more for each tensor if they have counts of their own.
//
// Host: coefficients

const GRAD_FACTOR = 0u;
const LEARNING_RATE = 1u;
const M_FACTOR = 2u;
const V_FACTOR = 3u;
const IS_SKIPPED = 4u;
const NOISE_KEY = 5u;

fn is_skipped() -> bool { return bits_coefficients(0u, IS_SKIPPED) != 0u; }

// The hash of kernary's `rounding_noise`.
const GOLDEN = 0x9e3779b9u;

fn scramble(words: vec4u) -> vec4u {
    var x = (words ^ (words >> vec4(16u))) * 0x85ebca6bu;
    x = (x ^ (x >> vec4(13u))) * 0xc2b2ae35u;
    return x ^ (x >> vec4(16u));
}

fn extend_key(key: u32, word: u32) -> u32 { return scramble(vec4((key + GOLDEN) ^ word)).x; }
