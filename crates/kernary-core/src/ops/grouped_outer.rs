//! [`GroupedOuter`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// Sums of outer products over runs of rows: `c[g] = Σ a[a_rows[r]]ᵀ · b[b_rows[r]]` over the rows `r` of group `g`.
///
/// That is the gradient of the right matrices of a [`GroupedGemm`](super::GroupedGemm). An empty group gets zeros. `S`, the
/// number of rows, is below 2³¹.
#[op("grouped_outer", check)]
pub struct GroupedOuter {
    /// The left factors, `[S, M]` of T, or with `a_rows` of any height.
    #[slot(floats, rank(2))]
    a: Input,
    /// The right factors, `[S, N]` of T, or with `b_rows` of any height.
    #[slot(dtype_of(a), rank(2))]
    b: Input,
    /// The row after each group's last, `[G]` of i32. One outside `0..=S`, or below the one before it, is a
    /// [`Fault`](crate::Fault), and is clamped.
    #[slot(dtypes(I32), rank(1))]
    ends: Input,
    /// The result, `[G, M, N]` of T or f32.
    #[slot(dtype_of(a), dtypes(F32))]
    c: Output,
    /// The row of `a` for each term, `[S]` of i32. One that `a` lacks stands for zeros.
    #[slot(dtypes(I32), rank(1))]
    a_rows: Option<Input>,
    /// The same for `b`.
    #[slot(dtypes(I32), rank(1))]
    b_rows: Option<Input>,
}

fn check(p: &Problem) -> Result<()> {
    let (left, right) = (rules::gathered_rows(p, A, A_ROWS)?, rules::gathered_rows(p, B, B_ROWS)?);
    if left != right {
        return Err(
            p.invalid(format!("{left} rows are taken from {A} and {right} from {B}, but must be as many"))
        );
    }
    let shape = [p.layout(ENDS).len(), p.layout(A).shape()[1], p.layout(B).shape()[1]];
    rules::shape(p, C, &shape, format_args!("the columns of {A} by those of {B} for each group"))
}
