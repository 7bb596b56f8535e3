//! [`TopK`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// The columns of the `k` greatest values in each row, greatest first. Of equal values the leftmost comes first.
///
/// NaN is above all else, as in PyTorch. Each of the `k` takes a step of its own, so this is no way to sort long rows.
///
/// ```
/// let dev = kernary::best()?;
/// let (x, mut indices) = (dev.upload(&[1.0f32, 5.0, 2.0, 5.0], &[1, 4])?, dev.upload(&[0; 3], &[1, 3])?);
/// dev.run(kernary::ops::TopK::new(&x, &mut indices))?;
/// assert_eq!(dev.download::<i32>(&indices)?, [1, 3, 2]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("top_k", check)]
pub struct TopK {
    /// The input, `[.., n]` of T, with `n` below 2³¹.
    #[slot(rows)]
    x: Input,
    /// Receives the columns, `[.., k]` of i32, with `k` up to `n`.
    #[slot(dtypes(I32), shape(Leading(x), Last(indices)), because("a row for each of `x`"))]
    indices: Output,
    /// Receives the values in them, `[.., k]` of T.
    #[slot(dtype_of(x), shape(All(indices)))]
    values: Option<Output>,
}

fn check(p: &Problem) -> Result<()> {
    let [n, k] = [X, INDICES].map(|slot| p.layout(slot).shape().last().copied().unwrap_or(0));
    if k > n {
        return Err(p.invalid(format!("{INDICES} has rows of {k}, but those of {X} have only {n} values")));
    }
    rules::countable(p, X, "columns", n)
}
