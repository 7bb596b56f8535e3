//! [`Multiply`] and its slots.

use crate::op;

/// The elementwise product of two tensors: `y = a · b`.
#[op("multiply", formula)]
pub struct Multiply {
    /// The first operand, `[.., n]` of T.
    #[slot(rows)]
    a: Input,
    /// The second, like `a`.
    #[slot(like(a))]
    b: Input,
    /// The result, like `a`.
    #[slot(like(a))]
    y: Output,
}

fn formula(op: Terms<'_>) {
    op.y.set(op.a * op.b);
}
