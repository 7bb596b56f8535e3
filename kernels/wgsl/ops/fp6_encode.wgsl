// Rounding to FP6. WGSL's division is not correctly rounded and may flush subnormals, so everything here works on
// bits, and gives the codes of every other backend.
//
// Imports: prelude, format/shorten
// Host: MANTISSA_BITS, codes, weight

const BIAS = select(1u, 3u, MANTISSA_BITS == 2u);
// 7.5 or 28.
const FP6_MAX_BITS = select(0x40f00000u, 0x41e00000u, MANTISSA_BITS == 2u);
const MIN_NORMAL_BITS = 0x800000u;

struct Normalized {
    significand: u32,
    exponent: i32,
}

fn normalized(bits: u32) -> Normalized {
    if bits >= MIN_NORMAL_BITS { return Normalized((bits & 0x7fffffu) | MIN_NORMAL_BITS, i32(bits >> 23u)); }
    let shift = countLeadingZeros(bits | 1u) - 8u;
    return Normalized((bits | u32(bits == 0u)) << shift, 1 - i32(shift));
}

// The nearest f32 to a quotient of magnitudes, by long division. It is 0 below the normal range and finite above.
fn divide(dividend: u32, divisor: u32) -> u32 {
    var a = normalized(dividend);
    let b = normalized(divisor);
    if a.significand < b.significand { a = Normalized(a.significand * 2u, a.exponent - 1); }
    var quotient = 1u;
    var rest = a.significand - b.significand;
    for (var digit = 0u; digit < 3u; digit++) {
        quotient = (quotient << 8u) | ((rest << 8u) / b.significand);
        rest = (rest << 8u) % b.significand;
    }
    let rounded = (quotient + (u32(rest != 0u) | ((quotient >> 1u) & 1u))) >> 1u;
    let exponent = min(a.exponent - b.exponent + 127, 253);
    return select((u32(exponent - 1) << 23u) + rounded, 0u, dividend == 0u || exponent < 1);
}

// Writes the codes of a quad of weights, given the bits of their scale.
fn encode_quad(row: u32, column: u32, scale: u32) {
    let values = load_weight(row, column);
    let sizes = magnitude_bits(values);
    let quotients =
        vec4(divide(sizes.x, scale), divide(sizes.y, scale), divide(sizes.z, scale), divide(sizes.w, scale));
    let signs = (bitcast<vec4u>(values) >> vec4(26u)) & vec4(32u);
    let bytes = (signs | shorten(min(quotients, vec4(FP6_MAX_BITS)), MANTISSA_BITS, BIAS)) << (LANES * 8u);
    put_codes(row, column, vec4(bytes.x | bytes.y | bytes.z | bytes.w));
}
