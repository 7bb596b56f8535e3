//! [`Softmax`] and its slots.

use crate::op;

/// The softmax of each row, `y = exp(x − L)`, or with `log` its logarithm, `y = x − L`, for `L = ln Σ exp(x)`.
///
/// −∞ masks an element. A row that is all masked gives NaN, as in PyTorch.
#[op("softmax", formula)]
pub struct Softmax {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// Computes log-softmax.
    log: bool,
}

fn formula(op: Terms<'_>) {
    let below = op.x - op.x.row_max();
    let total = below.exp().row_sum();
    op.y.set(if op.log { below - total.ln() } else { below.exp() * (1.0 / total) });
}
