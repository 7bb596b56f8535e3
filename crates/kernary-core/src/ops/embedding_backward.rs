//! [`EmbeddingBackward`] and its slots.

use crate::op;

/// The gradient of [`Embedding`](super::Embedding): `dtable[v]` is the sum of each `dy[i]` with `indices[i] = v`.
///
/// The sum is in f32 and rounded once. An index outside `0..V` is a [`Fault`](crate::Fault) and adds nothing.
#[op("embedding_backward")]
pub struct EmbeddingBackward {
    /// The gradient of the output, `[.., n]` of T.
    #[slot(rows)]
    dy: Input,
    /// The row for each position, `[..]` of i32 or i64.
    #[slot(labels(dy))]
    indices: Input,
    /// The gradient of the table, `[V, n]` of T or f32.
    #[slot(
        dtype_of(dy),
        dtypes(F32),
        rank(2),
        shape(Axis(dtable, 0), Last(dy)),
        because("with rows as long as those of `dy`"),
        read_if(accumulate)
    )]
    dtable: Update,
    /// Adds to what `dtable` holds, instead of replacing it.
    accumulate: bool,
}
