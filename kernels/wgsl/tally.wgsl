// A sum that keeps what is not finite out of the arithmetic: x adds the finite terms, y counts +∞ and z counts −∞.
// A NaN counts as both.
//
// Imports: prelude

fn tally(terms: vec4f) -> vec3f {
    let bits = to_bits(terms);
    let is_special = magnitude_bits(terms) >= vec4(INFINITY_BITS);
    let rises = any(is_special & (bits != vec4(SIGN_BIT | INFINITY_BITS)));
    let falls = any(is_special & (bits != vec4(INFINITY_BITS)));
    return vec3(sum_of(select(terms, ZEROS, is_special)), f32(rises), f32(falls));
}

fn value_of(sum: vec3f) -> f32 {
    if sum.y > 0.0 { return from_bits(select(INFINITY_BITS, NAN_BITS, sum.z > 0.0)); }
    return select(sum.x, minus_infinity(), sum.z > 0.0);
}
