// From packed codes to their values.
//
// Imports: format/f16, ops/fp6
// Host: MANTISSA_BITS

// A code's exponent lands in the low end of an f16's, so the f16 is its value over this, subnormals too. `unpack_f16`
// keeps those on every adapter.
const F16_CORRECTION = select(16384.0, 4096.0, MANTISSA_BITS == 2u);
// Between these block scales, every weight is an f16.
const LEAST_F16_SCALE = 127u - 20u;
const GREATEST_F16_SCALE = 127u + 11u;

// The codes in bytes 1 and 3 as two f16.
fn as_f16_pair(bytes: u32) -> u32 {
    if MANTISSA_BITS == 2u { return bytes & 0x9f009f00u; }
    return (bytes & 0x80008000u) | ((bytes >> 1u) & 0x0f800f80u);
}

fn decode(run: u32) -> vec4f { return unpack_f16(vec4(as_f16_pair(run << 8u), as_f16_pair(run), 0u, 0u)).xzyw; }
