// What every shader starts with. A shader is a kernel's file and those that it imports, after the host's definitions.
// Each file's header names all that it needs, and a test compiles it with nothing else:
//
//   Imports    other files, whose own imports and needs come with them
//   Host       CONSTANTS, `p.parameters`, and tensors with the accessors of `tensor.wgsl`
//   Importer   a function that some other file of the shader defines
//
// A loop that counts from 0 to a constant of up to 16 is unrolled, so that the arrays it indexes stay in registers.
//
// A thread's other loops may take only so many iterations in all (`Capabilities::loop_limit`), and a test adds them
// up. Unless a loop counts up to a constant, a parameter or a tensor's size, or through a list's chunk, the line above
// it gives the most that it takes.
//
// WGSL lets a compiler regroup arithmetic and assume that no infinity or NaN occurs, and Metal's does. So a mask, an
// infinite loss or the mark of a bad label is recognized by its bits and made from its bits. Those bits, and any value
// that must be rounded before it goes on, pass a fence: an operation that the compiler cannot see through.
//
// Host: ALIGNED, FENCES, p.zero

var<private> thread: u32;

// Kernels work on quads: four neighbouring elements of a row.
const LANES = vec4u(0, 1, 2, 3);
const ZEROS = vec4f(0.0);
const F32_MAX = 0x1.fffffep127f;
const LOG2_E = 1.4426950409f;
const F32_MIN_NORMAL = 0x1p-126f;
const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;

fn fence(bits: vec4u) -> vec4u { return bits ^ vec4(select(0u, p.zero, FENCES)); }
fn to_bits(x: vec4f) -> vec4u { return fence(bitcast<vec4u>(x)); }
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(fence(vec4(bits)).x); }
fn minus_infinity() -> f32 { return from_bits(SIGN_BIT | INFINITY_BITS); }
fn fenced(x: vec4f) -> vec4f { return bitcast<vec4f>(to_bits(x)); }
fn fenced_scalar(x: f32) -> f32 { return fenced(vec4(x)).x; }

fn magnitude_bits(x: vec4f) -> vec4u { return to_bits(x) & vec4(~SIGN_BIT); }
fn is_finite(x: f32) -> bool { return magnitude_bits(vec4(x)).x < INFINITY_BITS; }
fn are_nans(x: vec4f) -> vec4<bool> { return magnitude_bits(x) > vec4(INFINITY_BITS); }
fn are_minus_infinity(x: vec4f) -> vec4<bool> { return to_bits(x) == vec4(SIGN_BIT | INFINITY_BITS); }

// For a result that comes from `x` through a comparison or a built-in function, where fast math may lose a NaN.
fn keeping_nans(x: vec4f, result: vec4f) -> vec4f { return select(result, x, are_nans(x) & vec4(FENCES)); }

fn sum_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn max_of(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn div_ceil(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }

// Which lanes of the quad at `column` exist. A column may wrap around from below 0.
fn in_row(column: u32, width: u32) -> vec4<bool> {
    if ALIGNED { return vec4(column < width); }
    return column + LANES < vec4(width);
}

// An index is the low and high word of an i64.
fn is_below(index: vec2u, limit: u32) -> bool { return index.y == 0u && index.x < limit; }
