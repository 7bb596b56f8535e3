//! [`ColumnSum`] and its slots.

use crate::op;

/// The sum down each column, which is the gradient of a bias.
#[op("column_sum", formula)]
pub struct ColumnSum {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, `[n]` of any float dtype.
    #[slot(floats, shape(Last(x)))]
    y: Output,
}

fn formula(op: Terms<'_>) {
    op.y.set(op.x.column_sum());
}
