//! [`SquaredRelu`] and its slots.

use crate::op;

/// The activation of Nemotron and Primer: `y = max(x, 0)²`.
#[op("squared_relu", formula)]
pub struct SquaredRelu {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
}

fn formula(op: Terms<'_>) {
    op.y.set(op.x.at_least(0.0).square());
}
