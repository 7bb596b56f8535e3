//! The slots of [`AddRmsNorm`].

use super::Casting;
use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The output of a block's branch, `[.., n]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The residual stream, like `x`.
pub const RESIDUAL: Slot = Slot::input(1, "residual");
/// Receives the new residual stream, like `x`.
pub const SUM: Slot = Slot::output(2, "sum");
/// Receives its norm, like `x`.
pub const Y: Slot = Slot::output(3, "y");
/// A weight for each column, `[n]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(4, "weight").optional();
/// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
pub const BRANCH_SCALE: Slot = Slot::scalar(5, "branch_scale", 1.0, Domain::Finite);
/// Added to the mean square; 1e-6 by default.
pub const EPS: Slot = Slot::scalar(6, "eps", 1e-6, Domain::NonNegative);
/// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
pub const OFFSET: Slot = Slot::scalar(7, "offset", 0.0, Domain::Finite);
/// Where 16-bit data is rounded; [`Casting::Llama`] by default.
pub const CASTING: Slot = Slot::choice(8, "casting", &["llama", "gemma"]);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("add_rms_norm", &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING], check);

builder! {
    /// A residual connection and the [`RmsNorm`](super::RmsNorm) that follows it, in one pass.
    ///
    /// `sum = residual + branch_scale · x`, rounded once to T, and `y` is the norm of that rounded sum.
    AddRmsNorm
}

impl<'a> AddRmsNorm<'a> {
    /// Writes the new residual stream and its norm.
    pub fn new(
        x: impl Into<Input<'a>>,
        residual: impl Into<Input<'a>>,
        sum: impl Into<Output<'a>>,
        y: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(RESIDUAL, residual).output(SUM, sum).output(Y, y))
    }

    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
    pub fn branch_scale(self, branch_scale: f64) -> Self {
        Self(self.0.scalar(BRANCH_SCALE, branch_scale))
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

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    x.alike(p, &[RESIDUAL, SUM, Y])?;
    rules::needs(p, OFFSET, &[WEIGHT])?;
    x.per_column(p, &[WEIGHT])
}
