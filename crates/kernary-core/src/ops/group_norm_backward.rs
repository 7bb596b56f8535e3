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
    group_norm: slots![x],
    layer_norm_backward: slots![dy, dx],
    group_norm: slots![weight],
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
    group_norm: slots![groups, eps],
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
