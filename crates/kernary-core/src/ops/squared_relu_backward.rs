//! [`SquaredReluBackward`] and its slots.

use crate::op;

/// The gradient of [`SquaredRelu`](super::SquaredRelu): `dx = 2 · max(x, 0) · dy`.
#[op("squared_relu_backward", formula)]
pub struct SquaredReluBackward {
    squared_relu: slots![x],
    /// The gradient of the result, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
}

fn formula(op: Terms<'_>) {
    op.dx.set(2.0 * op.x.at_least(0.0) * op.dy);
}
