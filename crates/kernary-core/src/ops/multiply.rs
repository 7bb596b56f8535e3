//! [`Multiply`] and its slots.

use crate::op;

/// The elementwise product of two tensors: `y = a · b`.
#[op("multiply", formula)]
pub struct Multiply {
    add: slots![a, b, y],
}

fn formula(op: Terms<'_>) {
    op.y.set(op.a * op.b);
}
