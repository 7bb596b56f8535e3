//! [`GroupedGemm`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// A product whose right matrix differs between runs of rows: `c[r] = a[a_rows[r]] · b[g] + bias[g]` for each row `r` of group `g`.
///
/// Only the device reads the groups' sizes. Rows after the last group are zero. `S`, the number of rows, is below 2³¹.
#[op("grouped_gemm", check)]
pub struct GroupedGemm {
    /// The left matrix, `[S, K]` of T, or with `a_rows` of any height.
    #[slot(floats, rank(2))]
    a: Input,
    /// The right matrices, `[G, K, N]` of T. They may be transposed views.
    #[slot(dtype_of(a), rank(3))]
    b: Input,
    /// The row after each group's last, `[G]` of i32. One outside `0..=S`, or below the one before it, is a
    /// [`Fault`](crate::Fault), and is clamped.
    #[slot(dtypes(I32), rank(1), shape(Axis(b, 0)), because("one for each matrix of `b`"))]
    ends: Input,
    /// The result, `[S, N]` of T or f32.
    #[slot(dtype_of(a), dtypes(F32))]
    c: Output,
    /// The row of `a` for each of the result, `[S]` of i32. One that `a` lacks stands for zeros.
    #[slot(dtypes(I32), rank(1))]
    a_rows: Option<Input>,
    /// A row to add for each group, `[G, N]` of T.
    #[slot(dtype_of(a), shape(Axis(b, 0), Last(b)), because("a row for each matrix of `b`"))]
    bias: Option<Input>,
}

fn check(p: &Problem) -> Result<()> {
    let ([groups, _, n], [_, k]) = (rules::dims(p, B)?, rules::dims(p, A)?);
    rules::shape(p, B, &[groups, k, n], format_args!("with a row for each column of {A}"))?;
    let rows = rules::gathered_rows(p, A, A_ROWS)?;
    rules::shape(p, C, &[rows, n], format_args!("the rows taken from {A} by the columns of {B}"))
}
