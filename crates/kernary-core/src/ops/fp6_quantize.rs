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
/// Receives an E8M0 scale for each 32 values, `[N, ⌈K / 32⌉]` of u8. Stands in for `scales`.
pub const BLOCK_SCALES: Slot = Slot::output(4, "block_scales").optional();
/// How block scales are chosen; [`ScaleRule::Even`] by default.
pub const SCALE_RULE: Slot = Slot::choice(5, "scale_rule", &["even", "floor"]);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("fp6_quantize", &[WEIGHT, CODES, SCALES, GIVEN_SCALES, BLOCK_SCALES, SCALE_RULE], check);

builder! {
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

    /// Quantizes to OCP MXFP6. A byte `b` of `block_scales`, `[N, ⌈K / 32⌉]` of u8, means `2^(b − 127)`.
    pub fn block_scaled(
        weight: impl Into<Input<'a>>,
        codes: impl Into<Output<'a>>,
        block_scales: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(WEIGHT, weight).output(CODES, codes).output(BLOCK_SCALES, block_scales))
    }

    /// How block scales are chosen; [`ScaleRule::Even`] by default.
    pub fn scale_rule(self, rule: ScaleRule) -> Self {
        Self(self.0.integer(SCALE_RULE, rule as i64))
    }
}

/// How a block's scale follows from its largest magnitude, `amax`.
///
/// The scale is `2^(e − emax)`, where `emax` is 4 for e3m2 and 2 for e2m3. It is no less than `2^−127`, which a
/// block of zeros gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// `e` is the exponent of `amax` once that is rounded to the format's precision. Quark's default.
    #[default]
    Even,
    /// `e = ⌊log₂ amax⌋`, so that the largest values may saturate. The rule of the OCP specification.
    Floor,
}

impl ScaleRule {
    /// For backends: the rule that a problem holds in `slot`.
    pub fn of(problem: &Problem, slot: Slot) -> Self {
        [Self::Even, Self::Floor][problem.integer(slot) as usize]
    }

    /// For backends: what to add to the bits of `amax` as an f32, so that its exponent is `e`.
    #[doc(hidden)]
    pub fn carry(self, format: DType) -> u32 {
        match (self, format) {
            (Self::Floor, _) => 0,
            (Self::Even, DType::E3m2) => 1 << 20,
            (Self::Even, _) => 1 << 19,
        }
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, WEIGHT, DType::FLOATS)?;
    let [n, k] = rules::dims(p, WEIGHT)?;
    rules::dtype(p, CODES, DType::FP6)?;
    rules::shape(p, CODES, &[n, k], "like `weight`")?;
    if [SCALES, GIVEN_SCALES, BLOCK_SCALES].into_iter().filter(|slot| p.has(*slot)).count() != 1 {
        return Err(
            p.invalid(format!("exactly one of {SCALES}, {GIVEN_SCALES} and {BLOCK_SCALES} must be set"))
        );
    }
    rules::needs(p, SCALE_RULE, &[BLOCK_SCALES])?;
    rules::block_scales(p, BLOCK_SCALES, WEIGHT)?;
    [SCALES, GIVEN_SCALES].into_iter().try_for_each(|scales| {
        rules::dtype(p, scales, &[DType::F32])?;
        rules::shape(p, scales, &[n], "one value for each row of `weight`")
    })
}
