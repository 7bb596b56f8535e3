//! The slots of [`LayerNormBackward`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[.., n]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The gradient of the output, like `x`.
pub const DY: Slot = Slot::input(1, "dy");
/// The gradient of `x`, like `x`.
pub const DX: Slot = Slot::output(2, "dx");
/// A weight for each column, `[n]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(3, "weight").optional();
/// Receives the gradient of the weight, `[n]` of T or f32.
pub const DWEIGHT: Slot = Slot::output(4, "dweight").optional();
/// Receives the gradient of the bias, `[n]` of T or f32.
pub const DBIAS: Slot = Slot::output(5, "dbias").optional();
/// Added to the variance; 1e-5 by default.
pub const EPS: Slot = Slot::scalar(6, "eps", 1e-5, Domain::NonNegative);

/// The op's definition.
pub static OP: OpDef = OpDef::new("layer_norm_backward", &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS], check);

builder! {
    /// The gradients of [`LayerNorm`](super::LayerNorm).
    ///
    /// With `ρ = 1 / √(mean((x − μ)²) + eps)`, `x̂ = (x − μ)·ρ` and `a = dy · weight`:
    /// `dx = ρ · (a − mean(a) − x̂ · mean(a·x̂))`, `dweight = Σ dy·x̂` and `dbias = Σ dy` over the rows.
    /// `μ` and `ρ` are computed again, so the forward pass saves nothing.
    LayerNormBackward
}

impl<'a> LayerNormBackward<'a> {
    /// Writes the gradient of `x` to `dx`.
    pub fn new(x: impl Into<Input<'a>>, dy: impl Into<Input<'a>>, dx: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).input(DY, dy).output(DX, dx))
    }

    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// Receives the gradient of the weight, `[n]` of T or f32.
    pub fn dweight(self, dweight: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DWEIGHT, dweight))
    }

    /// Receives the gradient of the bias, `[n]` of T or f32.
    pub fn dbias(self, dbias: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DBIAS, dbias))
    }

    /// Added to the variance; 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(self.0.scalar(EPS, eps))
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    x.alike(p, &[DY, DX])?;
    x.per_column(p, &[WEIGHT, DWEIGHT, DBIAS])?;
    rules::needs(p, DWEIGHT, &[WEIGHT])
}
