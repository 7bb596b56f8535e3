//! The slots of [`EmbeddingBackward`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The gradient of the output, `[.., n]` of T.
pub const DY: Slot = Slot::input(0, "dy");
/// The row for each position, `[..]` of i32 or i64.
pub const INDICES: Slot = Slot::input(1, "indices");
/// The gradient of the table, `[V, n]` of T or f32.
pub const DTABLE: Slot = Slot::updated(2, "dtable");
/// Adds to what `dtable` holds, instead of replacing it.
pub const ACCUMULATE: Slot = Slot::flag(3, "accumulate");

/// The op's definition.
pub static OP: OpDef = OpDef::new("embedding_backward", &[DY, INDICES, DTABLE, ACCUMULATE], check);

builder! {
    /// The gradient of [`Embedding`](super::Embedding): `dtable[v]` is the sum of each `dy[i]` with `indices[i] = v`.
    ///
    /// The sum is in f32 and rounded once. An index outside `0..V` is a [`Fault`](crate::Fault) and adds nothing.
    EmbeddingBackward
}

impl<'a> EmbeddingBackward<'a> {
    /// Writes the gradient to `dtable`.
    pub fn new(
        dy: impl Into<Input<'a>>,
        indices: impl Into<Input<'a>>,
        dtable: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(DY, dy).input(INDICES, indices).output(DTABLE, dtable))
    }

    /// Adds to what `dtable` holds, instead of replacing it.
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self(self.0.integer(ACCUMULATE, accumulate.into()))
    }
}

fn check(p: &Problem) -> Result<()> {
    let dy = rules::float_rows(p, DY)?;
    dy.per_row(p, INDICES, DType::INDICES)?;
    rules::dtype(p, DTABLE, &[dy.dtype(), DType::F32])?;
    let [entries, _] = rules::dims(p, DTABLE)?;
    rules::shape(p, DTABLE, &[entries, dy.width()], "with rows as long as those of `dy`")
}
