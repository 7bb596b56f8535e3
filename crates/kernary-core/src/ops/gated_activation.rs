//! [`GatedActivation`] and its slots.

use super::activation::{Activation, Gate};
use crate::op;

/// Any activation as a gate, with the clamps of gpt-oss and DeepSeek V4.
///
/// `y = act(alpha · min(gate, limit)) / alpha · (clamp(up, ±limit) + up_offset)`, rounded once. With no `up` the last
/// factor is 1.
#[op("gated_activation", formula)]
pub struct GatedActivation {
    /// The input of the activation, `[.., n]` of T.
    #[slot(rows)]
    gate: Input,
    /// The result, like `gate`.
    #[slot(like(gate))]
    y: Output,
    /// What the activation multiplies, like `gate`.
    #[slot(like(gate))]
    up: Option<Input>,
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
    let [y, ..] = Gate { activation, limit, alpha, up_offset, clamp_activation }.apply(op.gate, op.up);
    op.y.set(y);
}
