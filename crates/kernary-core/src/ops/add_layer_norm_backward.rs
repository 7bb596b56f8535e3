//! The slots of [`AddLayerNormBackward`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The `sum` of the forward pass, `[.., n]` of T.
pub const SUM: Slot = Slot::input(0, "sum");
/// The gradient of `y`, like `sum`.
pub const DY: Slot = Slot::input(1, "dy");
/// The gradient of `residual`, like `sum`.
pub const DRESIDUAL: Slot = Slot::output(2, "dresidual");
/// The gradient that reaches `sum` from later blocks, like `sum`.
pub const DSUM: Slot = Slot::input(3, "dsum").optional();
/// Receives the gradient of `x`. With no `branch_scale` it equals `dresidual`, and need not be asked for.
pub const DX: Slot = Slot::output(4, "dx").optional();
/// A weight for each column, `[n]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(5, "weight").optional();
/// Receives the gradient of the weight, `[n]` of T or f32.
pub const DWEIGHT: Slot = Slot::output(6, "dweight").optional();
/// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
pub const BRANCH_SCALE: Slot = Slot::scalar(7, "branch_scale", 1.0, Domain::Finite);
/// Receives the gradient of the bias, `[n]` of T or f32.
pub const DBIAS: Slot = Slot::output(8, "dbias").optional();
/// Added to the variance; 1e-5 by default.
pub const EPS: Slot = Slot::scalar(9, "eps", 1e-5, Domain::NonNegative);

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "add_layer_norm_backward",
    &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS],
    check,
);

builder! {
    /// The gradients of [`AddLayerNorm`](super::AddLayerNorm), which takes the same options.
    ///
    /// With `g` the `dx` of [`LayerNormBackward`](super::LayerNormBackward) at `sum`, plus `dsum`:
    /// `dresidual = g` and `dx = branch_scale · g`, each rounded once.
    AddLayerNormBackward
}

impl<'a> AddLayerNormBackward<'a> {
    /// Writes the gradient of the residual stream to `dresidual`.
    pub fn new(
        sum: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        dresidual: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(SUM, sum).input(DY, dy).output(DRESIDUAL, dresidual))
    }

    /// The gradient that reaches `sum` from later blocks, like `sum`.
    pub fn dsum(self, dsum: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DSUM, dsum))
    }

    /// Receives the gradient of `x`. With no `branch_scale` it equals `dresidual`, and need not be asked for.
    pub fn dx(self, dx: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DX, dx))
    }

    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// Receives the gradient of the weight, `[n]` of T or f32.
    pub fn dweight(self, dweight: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DWEIGHT, dweight))
    }

    /// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
    pub fn branch_scale(self, branch_scale: f64) -> Self {
        Self(self.0.scalar(BRANCH_SCALE, branch_scale))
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
    let sum = rules::float_rows(p, SUM)?;
    sum.alike(p, &[DY, DRESIDUAL, DSUM, DX])?;
    sum.per_column(p, &[WEIGHT, DWEIGHT, DBIAS])?;
    rules::needs(p, BRANCH_SCALE, &[DX])?;
    rules::needs(p, DWEIGHT, &[WEIGHT])
}
