//! [`GatherSum`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// Weighted sums of a table's rows: `y[i] = Σₖ weights[i, k] · table[rows[i, k]]`, in the order of `k` and rounded once.
#[op("gather_sum", check)]
pub struct GatherSum {
    /// The table, `[S, n]` of T, with `S` below 2³¹.
    #[slot(floats, rank(2))]
    table: Input,
    /// The terms of each sum, `[sums, K]` of i32. A row that the table lacks stands for zeros.
    #[slot(dtypes(I32), rank(2))]
    rows: Input,
    /// The result, `[sums, n]` of T.
    #[slot(
        dtype_of(table),
        shape(Leading(rows), Last(table)),
        because("a row like the table's for each sum")
    )]
    y: Output,
    /// The weight of each term, `[sums, K]` of f32. Absent means ones.
    #[slot(dtypes(F32), shape(All(rows)))]
    weights: Option<Input>,
}

fn check(p: &Problem) -> Result<()> {
    rules::countable(p, TABLE, "rows", p.layout(TABLE).shape()[0])
}
