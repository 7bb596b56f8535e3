//! [`Argmax`] and its slots.

use super::TopK;
use crate::backend::Problem;
use crate::{Program, Result, op};

/// The column of the greatest value in each row: [`TopK`] with a `k` of 1.
///
/// ```
/// let dev = kernary::best()?;
/// let x = dev.upload(&[1.0f32, 5.0, 5.0], &[1, 3])?;
/// let [column] = dev.eval(kernary::ops::Argmax::new(&x, kernary::Output::NEW))?;
/// assert_eq!(dev.download::<i32>(&column)?, [1]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("argmax", check, program)]
pub struct Argmax {
    /// The input, `[.., n]` of T, with `n` from 1 to below 2³¹.
    #[slot(rows)]
    x: Input,
    /// Receives the columns, `[..]` of i32.
    #[slot(per_row(x), dtypes(I32))]
    indices: Output,
}

fn check(p: &Problem) -> Result<()> {
    super::rules::choosable(p, X)
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let [x, indices] = p.tensors([X, INDICES])?;
    p.step(TopK::new(x, indices.reshape(&[indices.shape(), &[1]].concat())?));
    Ok(())
}
