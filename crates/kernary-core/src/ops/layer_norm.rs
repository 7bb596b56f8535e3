//! The slots of [`LayerNorm`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[.., n]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The result, like `x`.
pub const Y: Slot = Slot::output(1, "y");
/// A weight for each column, `[n]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(2, "weight").optional();
/// A bias for each column, `[n]` of T or f32. Absent means zeros.
pub const BIAS: Slot = Slot::input(3, "bias").optional();
/// Added to the variance; 1e-5 by default.
pub const EPS: Slot = Slot::scalar(4, "eps", 1e-5, Domain::NonNegative);

/// The op's definition.
pub static OP: OpDef = OpDef::new("layer_norm", &[X, Y, WEIGHT, BIAS, EPS], check);

builder! {
    /// Layer normalization of each row.
    ///
    /// `y = x̂ · weight + bias`, where `x̂ = (x − μ) / √(mean((x − μ)²) + eps)` and `μ = mean(x)`.
    LayerNorm
}

impl<'a> LayerNorm<'a> {
    /// Normalizes `x` into `y`.
    pub fn new(x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).output(Y, y))
    }

    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// A bias for each column, `[n]` of T or f32. Absent means zeros.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(BIAS, bias))
    }

    /// Added to the variance; 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(self.0.scalar(EPS, eps))
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    x.alike(p, &[Y])?;
    x.per_column(p, &[WEIGHT, BIAS])
}
