//! [`GatedActivationBackward`] and its slots.

use super::activation::{Activation, Gate};
use crate::op;

/// The gradients of [`GatedActivation`](super::GatedActivation), which takes the same options.
///
/// A clamp passes the gradient of a value that equals its bound, as PyTorch's does. `scale`, `dscale` and `y` serve a
/// layer that weights each row of the result, as a mixture of experts does, and does not keep it.
#[op("gated_activation_backward", formula)]
pub struct GatedActivationBackward {
    /// The input of the activation, `[.., n]` of T.
    #[slot(rows)]
    gate: Input,
    /// The gradient of the output, like `gate`.
    #[slot(like(gate))]
    dy: Input,
    /// The gradient of `gate`.
    #[slot(like(gate))]
    dgate: Output,
    /// What the activation multiplies, like `gate`.
    #[slot(like(gate))]
    up: Option<Input>,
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
    /// The function `act`; [`Activation::Silu`] by default.
    activation: Activation,
    /// The bound of the clamps; none by default.
    #[slot(default(f64::INFINITY, Limit))]
    limit: f64,
    /// How steep the activation is: 1 by default, 1.702 for gpt-oss.
    #[slot(default(1.0, Positive))]
    alpha: f64,
    /// Added to what the activation multiplies: 0 by default, 1 for gpt-oss.
    #[slot(default(0.0, Finite), needs(up))]
    up_offset: f64,
    /// Bounds the activation by `limit`, and not its input.
    #[slot(needs(limit))]
    clamp_activation: bool,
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
