//! The slots of [`Embedding`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The table, `[V, n]` of T.
pub const TABLE: Slot = Slot::input(0, "table");
/// The row for each position, `[..]` of i32 or i64.
pub const INDICES: Slot = Slot::input(1, "indices");
/// The result, `[.., n]` of T.
pub const Y: Slot = Slot::output(2, "y");

/// The op's definition.
pub static OP: OpDef = OpDef::new("embedding", &[TABLE, INDICES, Y], check);

builder! {
    /// Looks up rows of a table: `y[i] = table[indices[i]]`.
    ///
    /// An index outside `0..V` is a [`Fault`](crate::Fault), and its row of `y` is zero.
    Embedding
}

impl<'a> Embedding<'a> {
    /// Writes the rows to `y`.
    pub fn new(table: impl Into<Input<'a>>, indices: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(TABLE, table).input(INDICES, indices).output(Y, y))
    }
}

fn check(p: &Problem) -> Result<()> {
    let table = rules::float_rows(p, TABLE)?;
    let [_, width] = rules::dims(p, TABLE)?;
    rules::dtype(p, INDICES, DType::INDICES)?;
    rules::dtype(p, Y, &[table.dtype()])?;
    rules::shape(p, Y, &[p.layout(INDICES).shape(), &[width]].concat(), "a row of `table` for each index")
}
