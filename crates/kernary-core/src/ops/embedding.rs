//! [`Embedding`] and its slots.

use crate::op;

/// Looks up rows of a table: `y[i] = table[indices[i]]`.
///
/// An index outside `0..V` is a [`Fault`](crate::Fault), and its row of `y` is zero.
#[op("embedding")]
pub struct Embedding {
    /// The table, `[V, n]` of T.
    #[slot(floats, rank(2))]
    table: Input,
    /// The row for each position, `[..]` of i32 or i64.
    #[slot(dtypes(I32, I64))]
    indices: Input,
    /// The result, `[.., n]` of T.
    #[slot(dtype_of(table), shape(All(indices), Last(table)), because("a row of `table` for each index"))]
    y: Output,
}
