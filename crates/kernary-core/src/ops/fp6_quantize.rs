//! [`Fp6Quantize`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Call, DType, Input, Output, Result, op};

/// Rounds a weight matrix to FP6 codes with a scale for each row, or for each block of 32 values. Codes and
/// scales are the form to save.
///
/// A code is the FP6 value nearest to the f32 quotient `weight / scale`: ties go to the even code, values
/// beyond the range saturate, and the sign of zero is kept. A computed scale is the row's largest magnitude
/// divided by the format's (28 or 7.5), no less than f32's least normal number, and 1 for a row of zeros.
/// A block's scale is the power of two that its [`ScaleRule`] gives.
///
/// A weight that is not finite, or a given scale that is not finite and positive, is a
/// [`Fault`](crate::Fault), and that row's results are unspecified. Of several such rows, any may be named.
#[op("fp6_quantize", check, no_new)]
pub struct Fp6Quantize {
    /// The weights, `[N, K]` of T.
    #[slot(floats, rank(2))]
    weight: Input,
    /// The codes, `[N, K]`. Their dtype, e3m2 or e2m3, picks the format.
    #[slot(dtypes(E3m2, E2m3), shape(All(weight)))]
    codes: Output,
    /// Receives the computed scales, `[N]` of f32.
    #[slot(per_row(weight), no_method)]
    scales: Option<Output>,
    /// The caller's scales, `[N]` of f32. Stands in for `scales`.
    #[slot(per_row(weight), no_method)]
    given_scales: Option<Input>,
    /// Receives an E8M0 scale for each 32 values, `[N, ⌈K / 32⌉]` of u8. Stands in for `scales`.
    #[slot(no_method)]
    block_scales: Option<Output>,
    /// How block scales are chosen; [`ScaleRule::Even`] by default.
    #[slot(needs(block_scales))]
    scale_rule: ScaleRule,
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

    /// Quantizes to OCP MXFP6. A byte `b` of `block_scales`, `[N, ⌈K / 32⌉]` of u8, means `2^(b − 127)`.
    pub fn block_scaled(
        weight: impl Into<Input<'a>>,
        codes: impl Into<Output<'a>>,
        block_scales: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(WEIGHT, weight).output(CODES, codes).output(BLOCK_SCALES, block_scales))
    }
}

choices! {
    /// How a block's scale follows from its largest magnitude, `amax`.
    ///
    /// The scale is `2^(e − emax)`, where `emax` is 4 for e3m2, 2 for e2m3, 8 for e4m3 and 15 for e5m2. It is no less
    /// than `2^−127`, which a block of zeros gets.
    pub enum ScaleRule {
        /// `e` is the exponent of `amax` once that is rounded to the format's precision. Quark's default.
        Even = "even",
        /// `e = ⌊log₂ amax⌋`, so that the largest values may saturate. The rule of the OCP specification.
        Floor = "floor",
    }
}

impl ScaleRule {
    /// For backends: what to add to the bits of `amax` as an f32, so that its exponent is `e`.
    #[doc(hidden)]
    pub fn carry(self, format: DType) -> u32 {
        let half_step = match format {
            DType::E3m2 => 1 << 20,
            DType::E2m3 => 1 << 19,
            DType::F32
            | DType::F16
            | DType::Bf16
            | DType::I32
            | DType::I64
            | DType::U8
            | DType::E4m3
            | DType::E5m2 => {
                panic!("{format} is not FP6")
            }
        };
        if self == Self::Even { half_step } else { 0 }
    }
}

fn check(p: &Problem) -> Result<()> {
    if [SCALES, GIVEN_SCALES, BLOCK_SCALES].into_iter().filter(|slot| p.has(*slot)).count() != 1 {
        return Err(
            p.invalid(format!("exactly one of {SCALES}, {GIVEN_SCALES} and {BLOCK_SCALES} must be set"))
        );
    }
    rules::block_scales(p, BLOCK_SCALES, WEIGHT)
}
