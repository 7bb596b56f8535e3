//! The slots of [`RmsNormBackward`].

use super::Casting;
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
/// Added to the mean square; 1e-6 by default.
pub const EPS: Slot = Slot::scalar(5, "eps", 1e-6, Domain::NonNegative);
/// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
pub const OFFSET: Slot = Slot::scalar(6, "offset", 0.0, Domain::Finite);
/// Where 16-bit data is rounded; [`Casting::Llama`] by default.
pub const CASTING: Slot = Slot::choice(7, "casting", &["llama", "gemma"]);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("rms_norm_backward", &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING], check);

builder! {
    /// The gradients of [`RmsNorm`](super::RmsNorm), which takes the same options.
    ///
    /// With `ρ = 1 / √(mean(x²) + eps)`, `x̂ = x·ρ` and `a = dy · (offset + weight)`:
    /// `dx = ρ · (a − x̂ · mean(a·x̂))` and `dweight = Σ dy·x̂` over the rows, which is 0 if there are none.
    /// `ρ` is computed again from the row already in hand, so the forward pass saves nothing.
    RmsNormBackward
}

impl<'a> RmsNormBackward<'a> {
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
    x.alike(p, &[DY, DX])?;
    x.per_column(p, &[WEIGHT, DWEIGHT])?;
    rules::needs(p, OFFSET, &[WEIGHT])?;
    rules::needs(p, DWEIGHT, &[WEIGHT])
}
