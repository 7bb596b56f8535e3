//! The slots of [`GroupNorm`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[N, C, ..]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The result, like `x`.
pub const Y: Slot = Slot::output(1, "y");
/// A weight for each channel, `[C]` of T or f32. Absent means ones.
pub const WEIGHT: Slot = Slot::input(2, "weight").optional();
/// A bias for each channel, `[C]` of T or f32. Absent means zeros.
pub const BIAS: Slot = Slot::input(3, "bias").optional();
/// How many groups the channels form. It must divide `C`.
pub const GROUPS: Slot = Slot::integer(4, "groups", 1);
/// Added to the variance; 1e-5 by default.
pub const EPS: Slot = Slot::scalar(5, "eps", 1e-5, Domain::NonNegative);

/// The op's definition.
pub static OP: OpDef = OpDef::new("group_norm", &[X, Y, WEIGHT, BIAS, GROUPS, EPS], check);

builder! {
    /// Normalization of each group of neighbouring channels of each sample.
    ///
    /// `y = x̂ · weight + bias`, with `x̂` as in [`LayerNorm`](super::LayerNorm) over all the elements of a group,
    /// and a weight and bias for each channel.
    GroupNorm
}

impl<'a> GroupNorm<'a> {
    /// Normalizes `x` into `y`.
    pub fn new(x: impl Into<Input<'a>>, groups: i64, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).integer(GROUPS, groups).output(Y, y))
    }

    /// A weight for each channel, `[C]` of T or f32. Absent means ones.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WEIGHT, weight))
    }

    /// A bias for each channel, `[C]` of T or f32. Absent means zeros.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(BIAS, bias))
    }

    /// Added to the variance; 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(self.0.scalar(EPS, eps))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, X)?.alike(p, &[Y])?;
    rules::grouped_channels(p, X, GROUPS, &[WEIGHT, BIAS])
}
