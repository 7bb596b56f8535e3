//! [`Add`] and its slots.

use crate::op;

/// The sum of two tensors: `y = a + b`. The gradient of each is that of `y`.
#[op("add", formula)]
pub struct Add {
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
    op.y.set(op.a + op.b);
}
