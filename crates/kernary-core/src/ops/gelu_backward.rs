//! [`GeluBackward`] and its slots.

use super::Approximate;
use crate::op;

/// The gradient of [`Gelu`](super::Gelu): `dx = dy · gelu′(x)`.
#[op("gelu_backward", formula)]
pub struct GeluBackward {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The gradient of the result, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// Which GELU; [`Approximate::None`], the exact one, by default.
    approximate: Approximate,
}

fn formula(op: Terms<'_>) {
    let [_, slope] = op.x.gelu(op.approximate);
    op.dx.set(op.dy * slope);
}
