//! The slots of [`Fp6Quantize`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The weights, `[N, K]` of T.
pub const WEIGHT: Slot = Slot::input(0, "weight");
/// The codes, `[N, K]`. Their dtype, e3m2 or e2m3, picks the format.
pub const CODES: Slot = Slot::output(1, "codes");
/// Receives the computed scales, `[N]` of f32.
pub const SCALES: Slot = Slot::output(2, "scales").optional();
/// The caller's scales, `[N]` of f32. Stands in for `scales`.
pub const GIVEN_SCALES: Slot = Slot::input(3, "given_scales").optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new("fp6_quantize", &[WEIGHT, CODES, SCALES, GIVEN_SCALES], check);

builder! {
    /// Rounds a weight matrix to FP6 codes with a scale for each row. Codes and scales are the form to save.
    ///
    /// A code is the FP6 value nearest to the f32 quotient `weight / scale`: ties go to the even code, values
    /// beyond the range saturate, and the sign of zero is kept. A computed scale is the row's largest magnitude
    /// divided by the format's (28 or 7.5), no less than f32's least normal number, and 1 for a row of zeros.
    ///
    /// A weight that is not finite, or a given scale that is not finite and positive, is a
    /// [`Fault`](crate::Fault), and that row's results are unspecified. Of several such rows, any may be named.
    Fp6Quantize
}

impl<'a> Fp6Quantize<'a> {
    /// Quantizes with computed scales.
    pub fn new(
        weight: impl Into<Input<'a>>,
        codes: impl Into<Output<'a>>,
        scales: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(WEIGHT, weight).output(CODES, codes).output(SCALES, scales))
    }

    /// Quantizes with the caller's scales.
    pub fn with_scales(
        weight: impl Into<Input<'a>>,
        given_scales: impl Into<Input<'a>>,
        codes: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(WEIGHT, weight).input(GIVEN_SCALES, given_scales).output(CODES, codes))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, WEIGHT, DType::FLOATS)?;
    let [n, k] = rules::dims(p, WEIGHT)?;
    rules::dtype(p, CODES, DType::FP6)?;
    rules::shape(p, CODES, &[n, k], "like `weight`")?;
    let scales = rules::either(p, SCALES, GIVEN_SCALES)?;
    rules::dtype(p, scales, &[DType::F32])?;
    rules::shape(p, scales, &[n], "one value for each row of `weight`")
}
