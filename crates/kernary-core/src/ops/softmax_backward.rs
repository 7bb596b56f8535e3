//! [`SoftmaxBackward`] and its slots.

use crate::op;

/// The gradient of [`Softmax`](super::Softmax), from its result.
///
/// `dx = y · (dy − Σ dy·y)`, or with `log`, `dx = dy − exp(y) · Σ dy`.
#[op("softmax_backward", formula)]
pub struct SoftmaxBackward {
    /// The result of the forward pass, `[.., n]` of T.
    #[slot(rows)]
    y: Input,
    /// Its gradient, like `y`.
    #[slot(like(y))]
    dy: Input,
    /// The gradient of the input, like `y`.
    #[slot(like(y))]
    dx: Output,
    /// Whether `y` is a log-softmax.
    log: bool,
}

fn formula(op: Terms<'_>) {
    let Terms { y, dy, .. } = op;
    op.dx.set(if op.log { dy - y.exp() * dy.row_sum() } else { y * (dy - (dy * y).row_sum()) });
}
