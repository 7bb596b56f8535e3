//! [`MultiplyBackward`] and its slots.

use crate::op;

/// The gradients of [`Multiply`](super::Multiply): `da = dy · b` and `db = dy · a`.
#[op("multiply_backward", formula)]
pub struct MultiplyBackward {
    multiply: slots![a, b],
    /// The gradient of the result, like `a`.
    #[slot(like(a))]
    dy: Input,
    /// The gradient of `a`, like `a`.
    #[slot(like(a))]
    da: Output,
    /// The gradient of `b`, like `a`.
    #[slot(like(a))]
    db: Output,
}

fn formula(op: Terms<'_>) {
    op.da.set(op.dy * op.b);
    op.db.set(op.dy * op.a);
}
