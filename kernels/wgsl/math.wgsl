// Functions over the whole range of f32. WGSL leaves the built-in ones undefined at infinities, NaNs and poles, so
// behind FENCES those results are picked by bits.
//
// Imports: prelude
// Host: FENCES, p.zero

fn constant(bits: u32) -> vec4f { return vec4(from_bits(bits)); }
fn with_sign_of(x: vec4f, size: vec4u) -> vec4f { return bitcast<vec4f>(size | (to_bits(x) & vec4(SIGN_BIT))); }
fn are_zeros(x: vec4f) -> vec4<bool> { return magnitude_bits(x) < vec4(bitcast<u32>(F32_MIN_NORMAL)); }
fn are_infinite(x: vec4f) -> vec4<bool> { return magnitude_bits(x) == vec4(INFINITY_BITS); }

// Where a comparison can hold.
fn are_ordered(a: vec4f, b: vec4f) -> vec4<bool> { return !((are_nans(a) | are_nans(b)) & vec4(FENCES)); }

// Even NVIDIA's compiler makes a maximum or minimum of a choice between two values that were compared, and so loses a NaN.
fn safe_select(no: vec4f, yes: vec4f, mask: vec4<bool>) -> vec4f {
    return select(no, bitcast<vec4f>(bitcast<vec4u>(yes) ^ vec4(p.zero)), mask);
}

// The `result` of a function that is NaN below zero, given the bits of its limits.
fn of_positive(x: vec4f, result: vec4f, at_zero: u32, at_infinity: u32) -> vec4f {
    if !FENCES { return result; }
    let special = select(constant(NAN_BITS), constant(at_infinity), to_bits(x) == vec4(INFINITY_BITS));
    return select(select(result, special, to_bits(x) >= vec4(INFINITY_BITS)), constant(at_zero), are_zeros(x));
}

fn safe_sqrt(x: vec4f) -> vec4f { return of_positive(x, sqrt(x), 0u, INFINITY_BITS); }
fn safe_rsqrt(x: vec4f) -> vec4f { return of_positive(x, inverseSqrt(x), INFINITY_BITS, 0u); }
fn safe_log(x: vec4f) -> vec4f { return of_positive(x, log(x), SIGN_BIT | INFINITY_BITS, INFINITY_BITS); }

fn safe_exp(x: vec4f) -> vec4f {
    if !FENCES { return exp(x); }
    // The magnitudes of floats compare as their bits do.
    let underflows = to_bits(x) > vec4(bitcast<u32>(-104.0f));
    let overflows = bitcast<vec4i>(to_bits(x)) > vec4(bitcast<i32>(88.72283f));
    return keeping_nans(x, select(select(exp(x), ZEROS, underflows), constant(INFINITY_BITS), overflows));
}

fn safe_recip(x: vec4f) -> vec4f {
    if !FENCES { return 1.0 / x; }
    let limit = with_sign_of(x, select(vec4(0u), vec4(INFINITY_BITS), are_zeros(x)));
    return select(fenced(1.0 / x), limit, are_zeros(x) | are_infinite(x));
}

// The built-in quotient is precise only up to a divisor of 2¹²⁶.
fn safe_divide(a: vec4f, b: vec4f) -> vec4f {
    let scale = select(vec4(1.0), vec4(0.25), abs(b) > vec4(0x1p126f));
    let quotient = fenced(fenced(a * scale) / fenced(b * scale));
    return select(quotient, a * safe_recip(b), (are_zeros(b) | are_infinite(b)) & vec4(FENCES));
}

// The built-in may overflow, and has only an absolute precision.
fn safe_tanh(x: vec4f) -> vec4f {
    let s = x * x;
    let near_zero = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    let e = safe_exp(-2.0 * abs(x));
    return keeping_nans(x, select(with_sign_of(x, to_bits((1.0 - e) / (1.0 + e))), near_zero, abs(x) < vec4(0.25)));
}
