//! [`GeluBackward`] and its slots.

use super::Approximate;
use crate::op;

/// The gradient of [`Gelu`](super::Gelu): `dx = dy · gelu′(x)`.
#[op("gelu_backward", formula)]
pub struct GeluBackward {
    gelu: slots![x],
    /// The gradient of the result, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    gelu: slots![approximate],
}

fn formula(op: Terms<'_>) {
    let [_, slope] = op.x.gelu(op.approximate);
    op.dx.set(op.dy * slope);
}
