// Rounding on bits.

// The bits of the nearest value, ties to even, in a float format with fewer bits and no greatest exponent.
fn shorten(magnitude: vec4u, mantissa_bits: u32, bias: u32) -> vec4u {
    let exponent = magnitude >> vec4(23u);
    let least_normal = 128u - bias;
    let is_normal = exponent >= vec4(least_normal);
    let significand = (magnitude & vec4(0x7fffffu)) | vec4(0x800000u);
    let long = select(significand, magnitude - ((least_normal - 1u) << 23u), is_normal);
    let dropped = min(23u - mantissa_bits + select(least_normal - exponent, vec4(0u), is_normal), vec4(31u));
    let below_half = (vec4(1u) << (dropped - 1u)) - 1u;
    return (long + below_half + ((long >> dropped) & vec4(1u))) >> dropped;
}
