//! [`Fp8Dequantize`] and its slots.

use crate::op;

/// The values of FP8 codes: `y = scale · codes`. With no scale it is exact in every float dtype.
#[op("fp8_dequantize", formula)]
pub struct Fp8Dequantize {
    /// The codes, `[.., n]` of E4M3 or E5M2.
    #[slot(rows, dtypes(E4m3, E5m2))]
    codes: Input,
    /// The result, of any float dtype.
    #[slot(floats, shape(All(codes)))]
    y: Output,
    /// One f32. Absent means 1.
    #[slot(single)]
    scale: Option<Input>,
}

fn formula(op: Terms<'_>) {
    op.y.set(super::norm_formulas::times(op.codes, op.scale));
}
