//! [`GroupNormBackward`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Call, Input, Output, Result, op};

/// The gradients of [`GroupNorm`](super::GroupNorm).
///
/// `dx` is that of [`LayerNormBackward`](super::LayerNormBackward) over each group. `dweight = Σ dy·x̂` and
/// `dbias = Σ dy` run over a channel's elements in every sample.
#[op("group_norm_backward", check, no_new)]
pub struct GroupNormBackward {
    /// The input, `[N, C, ..]` of T.
    #[slot(rows)]
    x: Input,
    /// The gradient of the output, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// A weight for each channel, `[C]` of T or f32. Absent means ones.
    #[slot(dtype_of(x), dtypes(F32), shape(Axis(x, 1)), because("one value for each channel of `x`"))]
    weight: Option<Input>,
    /// Receives the gradient of the weight, `[C]` of T or f32.
    #[slot(
        dtype_of(x),
        dtypes(F32),
        shape(Axis(x, 1)),
        because("one value for each channel of `x`"),
        needs(weight)
    )]
    dweight: Option<Output>,
    /// Receives the gradient of the bias, `[C]` of T or f32.
    #[slot(dtype_of(x), dtypes(F32), shape(Axis(x, 1)), because("one value for each channel of `x`"))]
    dbias: Option<Output>,
    /// How many groups the channels form. It must divide `C`.
    #[slot(default(1), at_least(1), no_method)]
    groups: i64,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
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
}

fn check(p: &Problem) -> Result<()> {
    rules::grouped_channels(p, X, GROUPS)
}
