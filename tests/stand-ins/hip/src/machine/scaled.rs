//! CDNA 4's `v_mfma_scale_f32_16x16x128_f8f6f4`, whose operands have a format each and a scale for each 32 along K.
//!
//! The layouts are those in the tables of Composable Kernel's tests of the instruction, and in its packed FP6 type.

use super::matrix::Product;
use crate::float::Element;

const SIDE: usize = 16;
const DEPTH: usize = 128;
const BLOCK: usize = 32;

/// The value of a lane's `input`, and where along K it lies.
fn element(format: u32, registers: &[u8; 32], group: usize, input: usize) -> (f64, usize) {
    let (exponent_bits, mantissa_bits) = match format {
        0 => (4, 3),
        2 => (2, 3),
        3 => (3, 2),
        _ => unreachable!("builtins.h admits no other format"),
    };
    let width = 1 + exponent_bits + mantissa_bits;
    let bit = |at: usize| i32::from(registers[at / 8] >> (at % 8) & 1);
    let field = |first: usize, len: usize| (0..len).map(|i| bit(input * width + first + i) << i).sum::<i32>();
    let (mantissa, exponent) = (field(0, mantissa_bits), field(mantissa_bits, exponent_bits));
    let significand = f64::from(exponent.min(1)) + f64::from(mantissa) / f64::from(1 << mantissa_bits);
    let magnitude = match (width, exponent, mantissa) {
        (8, 15, 7) => f64::NAN,
        _ => significand * 2f64.powi(exponent.max(1) + 1 - (1 << (exponent_bits - 1))),
    };
    let k = if width == 8 { 64 * (input / 16) + 16 * group + input % 16 } else { BLOCK * group + input };
    (if field(width - 1, 1) == 1 { -magnitude } else { magnitude }, k)
}

/// # Safety
/// `lanes` must be a whole wave at this instruction, with operands of its sizes.
pub(super) unsafe fn multiply(lanes: &[&Product]) {
    // A and Bᵀ.
    let mut operands = [[[0f64; DEPTH]; SIDE]; 2];
    for (lane, product) in lanes.iter().enumerate() {
        for (which, address) in [product.a, product.b].into_iter().enumerate() {
            // SAFETY: the caller vouches for the operand's eight registers.
            let registers = unsafe { &*(address as *const [u8; 32]) };
            for input in 0..BLOCK {
                let (value, k) = element(product.formats[which], registers, lane / SIDE, input);
                let scale = match lanes[k / BLOCK * SIDE + lane % SIDE].scales[which] {
                    255 => f64::NAN,
                    byte => 2f64.powi(byte as i32 - 127),
                };
                operands[which][lane % SIDE][k] = value * scale;
            }
        }
    }
    let [a, b] = &operands;
    for (lane, product) in lanes.iter().enumerate() {
        for sum in 0..4 {
            let dot: f64 = a[lane / SIDE * 4 + sum].iter().zip(&b[lane % SIDE]).map(|(a, b)| a * b).sum();
            // SAFETY: as above, for its four sums.
            unsafe {
                let c = Element::F32.read(product.sums, sum, false);
                Element::F32.write(product.sums, sum, (f64::from(c) + dot) as f32);
            }
        }
    }
}
