//! [`GatedActivationBackward`] and its slots.

use super::activation::{Activation, Gate};
use crate::op;

/// The gradients of [`GatedActivation`](super::GatedActivation), which takes the same options.
///
/// A clamp passes the gradient of a value that equals its bound, as PyTorch's does. `scale`, `dscale` and `y` serve a
/// layer that weights each row of the result, as a mixture of experts does, and does not keep it.
#[op("gated_activation_backward", formula)]
pub struct GatedActivationBackward {
    gated_activation: slots![gate],
    /// The gradient of the output, like `gate`.
    #[slot(like(gate))]
    dy: Input,
    /// The gradient of `gate`.
    #[slot(like(gate))]
    dgate: Output,
    gated_activation: slots![up],
    /// Receives the gradient of `up`.
    #[slot(like(gate), needs(up))]
    dup: Option<Output>,
    /// An f32 for each row, which multiplied the output.
    #[slot(per_row(gate))]
    scale: Option<Input>,
    /// Receives the gradient of `scale`.
    #[slot(per_row(gate), needs(scale))]
    dscale: Option<Output>,
    /// Receives the output again, times `scale`.
    #[slot(like(gate))]
    y: Option<Output>,
    gated_activation: slots![activation, limit, alpha, up_offset, clamp_activation],
}

fn formula(op: Terms<'_>) {
    let Terms { activation, limit, alpha, up_offset, clamp_activation, .. } = op;
    let [y, by_gate, by_up] =
        Gate { activation, limit, alpha, up_offset, clamp_activation }.apply(op.gate, op.up);
    let scaled = |value| super::norm_formulas::times(value, op.scale);
    op.dgate.set(scaled(op.dy) * by_gate);
    op.dup.set(scaled(op.dy) * by_up);
    op.dscale.set((op.dy * y).row_sum());
    op.y.set(scaled(y));
}
