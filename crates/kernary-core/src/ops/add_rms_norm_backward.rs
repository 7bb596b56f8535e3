//! The slots of [`AddRmsNormBackward`].

use super::Casting;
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
/// Added to the mean square; 1e-6 by default.
pub const EPS: Slot = Slot::scalar(8, "eps", 1e-6, Domain::NonNegative);
/// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
pub const OFFSET: Slot = Slot::scalar(9, "offset", 0.0, Domain::Finite);
/// Where 16-bit data is rounded; [`Casting::Llama`] by default.
pub const CASTING: Slot = Slot::choice(10, "casting", &["llama", "gemma"]);

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "add_rms_norm_backward",
    &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING],
    check,
);

builder! {
    /// The gradients of [`AddRmsNorm`](super::AddRmsNorm), which takes the same options.
    ///
    /// With `g` the `dx` of [`RmsNormBackward`](super::RmsNormBackward) at `sum`, plus `dsum`:
    /// `dresidual = g` and `dx = branch_scale · g`, each rounded once.
    AddRmsNormBackward
}

impl<'a> AddRmsNormBackward<'a> {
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
    let sum = rules::float_rows(p, SUM)?;
    sum.alike(p, &[DY, DRESIDUAL, DSUM, DX])?;
    sum.per_column(p, &[WEIGHT, DWEIGHT])?;
    rules::needs(p, OFFSET, &[WEIGHT])?;
    rules::needs(p, BRANCH_SCALE, &[DX])?;
    rules::needs(p, DWEIGHT, &[WEIGHT])
}
