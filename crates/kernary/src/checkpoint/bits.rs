//! Codes in a file: four make the 24-bit word `c0 + c1·2⁶ + c2·2¹² + c3·2¹⁸`, low byte first.

use crate::DType;

/// `codes` holds a multiple of four.
pub(super) fn pack(codes: &[u8]) -> Vec<u8> {
    let runs = codes.as_chunks().0.iter();
    runs.flat_map(|&[a, b, c, d]| [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2]).collect()
}

/// `bytes` holds a multiple of three, and `codes` four for each three.
pub(super) fn unpack(bytes: &[u8], codes: &mut [u8]) {
    for (&[low, middle, high], run) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        *run = [low & 63, (low >> 6 | middle << 2) & 63, (middle >> 4 | high << 4) & 63, high >> 2];
    }
}

/// What each code of `format` stands for.
pub(super) fn values(format: DType) -> [f64; 64] {
    let (mantissa_bits, bias) = if format == DType::E3m2 { (2, 3) } else { (3, 1) };
    std::array::from_fn(|code| {
        let steps = 1 << mantissa_bits;
        let (exponent, mantissa) = ((code as i32 & 31) / steps, code as i32 % steps);
        let significand = mantissa + if exponent > 0 { steps } else { 0 };
        let magnitude = f64::from(significand) * 2f64.powi(exponent.max(1) - bias - mantissa_bits);
        if code < 32 { magnitude } else { -magnitude }
    })
}
