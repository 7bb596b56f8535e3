//! The slots of [`RmsNorm`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[.., n]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The result, like `x`.
pub const Y: Slot = Slot::output(1, "y");
/// A weight for each column, `[n]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(2, "weight").optional();
/// Added to the mean square; 1e-6 by default.
pub const EPS: Slot = Slot::scalar(3, "eps", 1e-6, Domain::NonNegative);
/// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
pub const OFFSET: Slot = Slot::scalar(4, "offset", 0.0, Domain::Finite);
/// Where 16-bit data is rounded; [`Casting::Llama`] by default.
pub const CASTING: Slot = Slot::choice(5, "casting", &["llama", "gemma"]);

/// The op's definition.
pub static OP: OpDef = OpDef::new("rms_norm", &[X, Y, WEIGHT, EPS, OFFSET, CASTING], check);

builder! {
    /// Root-mean-square normalization of each row.
    ///
    /// `y = x̂ · (offset + weight)`, where `x̂ = x / √(mean(x²) + eps)`.
    RmsNorm
}

impl<'a> RmsNorm<'a> {
    /// Normalizes `x` into `y`.
    pub fn new(x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).output(Y, y))
    }

    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// Added to the mean square; 1e-6 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(self.0.scalar(EPS, eps))
    }

    /// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
    pub fn offset(self, offset: f64) -> Self {
        Self(self.0.scalar(OFFSET, offset))
    }

    /// Where 16-bit data is rounded; [`Casting::Llama`] by default.
    pub fn casting(self, casting: Casting) -> Self {
        Self(self.0.integer(CASTING, casting as i64))
    }
}

/// Where RMSNorm rounds 16-bit data. The two agree in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Casting {
    /// `x̂` is rounded to T before it meets the weight, and before it meets `dy` in the weight's gradient.
    #[default]
    Llama,
    /// Only the result is rounded.
    Gemma,
}

impl Casting {
    /// For backends: the casting that a problem holds in `slot`.
    pub fn of(problem: &Problem, slot: Slot) -> Self {
        [Self::Llama, Self::Gemma][problem.integer(slot) as usize]
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    x.alike(p, &[Y])?;
    x.per_column(p, &[WEIGHT])?;
    rules::needs(p, OFFSET, &[WEIGHT])
}
