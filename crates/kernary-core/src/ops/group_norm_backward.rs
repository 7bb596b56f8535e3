//! The slots of [`GroupNormBackward`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[N, C, ..]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The gradient of the output, like `x`.
pub const DY: Slot = Slot::input(1, "dy");
/// The gradient of `x`, like `x`.
pub const DX: Slot = Slot::output(2, "dx");
/// A weight for each channel, `[C]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(3, "weight").optional();
/// Receives the gradient of the weight, `[C]` of T or f32.
pub const DWEIGHT: Slot = Slot::output(4, "dweight").optional();
/// Receives the gradient of the bias, `[C]` of T or f32.
pub const DBIAS: Slot = Slot::output(5, "dbias").optional();
/// How many groups the channels form. It must divide `C`.
pub const GROUPS: Slot = Slot::integer(6, "groups", 1);
/// Added to the variance; 1e-5 by default.
pub const EPS: Slot = Slot::scalar(7, "eps", 1e-5, Domain::NonNegative);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("group_norm_backward", &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, GROUPS, EPS], check);

builder! {
    /// The gradients of [`GroupNorm`](super::GroupNorm).
    ///
    /// `dx` is that of [`LayerNormBackward`](super::LayerNormBackward) over each group. `dweight = Σ dy·x̂` and
    /// `dbias = Σ dy` run over a channel's elements in every sample.
    GroupNormBackward
}

impl<'a> GroupNormBackward<'a> {
    /// Writes the gradient of `x` to `dx`.
    pub fn new(
        x: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        groups: i64,
        dx: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(DY, dy).integer(GROUPS, groups).output(DX, dx))
    }

    /// A weight for each channel, `[C]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// Receives the gradient of the weight, `[C]` of T or f32.
    pub fn dweight(self, dweight: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DWEIGHT, dweight))
    }

    /// Receives the gradient of the bias, `[C]` of T or f32.
    pub fn dbias(self, dbias: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DBIAS, dbias))
    }

    /// Added to the variance; 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(self.0.scalar(EPS, eps))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, X)?.alike(p, &[DY, DX])?;
    rules::grouped_channels(p, X, GROUPS, &[WEIGHT, DWEIGHT, DBIAS])?;
    rules::needs(p, DWEIGHT, &[WEIGHT])
}
