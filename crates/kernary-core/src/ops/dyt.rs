//! [`Dyt`] and its slots.

use super::norm_formulas::times;
use crate::op;

/// Dynamic tanh, which stands in for a norm and takes no statistics: `y = weight · tanh(alpha · x) + bias`.
#[op("dyt", formula)]
pub struct Dyt {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The steepness: one element of T or f32.
    #[slot(single, dtype_of(x))]
    alpha: Input,
    layer_norm: slots![y, weight, bias],
}

fn formula(op: Terms<'_>) {
    let y = times((op.alpha * op.x).tanh(), op.weight);
    op.y.set(op.bias.map_or(y, |bias| y + bias));
}
