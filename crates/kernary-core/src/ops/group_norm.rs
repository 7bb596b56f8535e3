//! [`GroupNorm`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Call, Input, Output, Result, op};

/// Normalization of each group of neighbouring channels of each sample.
///
/// `y = x̂ · weight + bias`, with `x̂` as in [`LayerNorm`](super::LayerNorm) over all the elements of a group,
/// and a weight and bias for each channel.
#[op("group_norm", check, no_new)]
pub struct GroupNorm {
    /// The input, `[N, C, ..]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// A weight for each channel, `[C]` of T or f32. Absent means ones.
    #[slot(dtype_of(x), dtypes(F32), shape(Axis(x, 1)), because("one value for each channel of `x`"))]
    weight: Option<Input>,
    /// A bias for each channel, `[C]` of T or f32. Absent means zeros.
    #[slot(dtype_of(x), dtypes(F32), shape(Axis(x, 1)), because("one value for each channel of `x`"))]
    bias: Option<Input>,
    /// How many groups the channels form. It must divide `C`.
    #[slot(default(1), at_least(1), no_method)]
    groups: i64,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
}

impl<'a> GroupNorm<'a> {
    /// Normalizes `x` into `y`.
    pub fn new(x: impl Into<Input<'a>>, groups: i64, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).integer(GROUPS, groups).output(Y, y))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::grouped_channels(p, X, GROUPS)
}
