//! [`Linear`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::compose::linear::program;
use crate::{DType, Result, op};

/// A layer's product with what follows it: `y = alpha · x_scale · weight_scale · x·weightᵀ + bias + addend`, rounded once.
///
/// The factors are of one float dtype, or both are FP8. For a gradient, pass [transposed views](crate::View::transpose).
/// FP8 tensor cores need dense rows of a multiple of 16 codes, and keep only about 14 bits of a running sum. Where they
/// do not serve, the codes are widened and multiplied exactly.
///
/// ```
/// let dev = kernary::best()?;
/// let (x, weight) = (dev.upload(&[1.0f32, 2.0], &[1, 2])?, dev.upload(&[3.0f32, 4.0], &[1, 2])?);
/// let (residual, mut y) = (dev.upload(&[0.5f32], &[1, 1])?, dev.upload(&[0.0f32], &[1, 1])?);
/// dev.run(kernary::ops::Linear::new(&x, &weight, &mut y).alpha(2.0).addend(&residual))?;
/// assert_eq!(dev.download::<f32>(&y)?, [22.5]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("linear", check, program)]
pub struct Linear {
    /// The input, `[M, K]` of T, E4M3 or E5M2.
    #[slot(dtypes(F32, F16, Bf16, E4m3, E5m2), rank(2))]
    x: Input,
    /// The weight, `[N, K]`.
    #[slot(rank(2), shape(Leading(weight), Last(x)), because("with rows as long as those of `x`"))]
    weight: Input,
    /// The result, `[M, N]` of T or f32. For FP8 it may be of any float dtype.
    #[slot(floats, shape(Leading(x), Leading(weight)), because("the rows of `x` by those of `weight`"))]
    y: Output,
    /// Added to each row, `[N]` of any float dtype. That of `y` is fastest.
    #[slot(floats, shape(Last(y)))]
    bias: Option<Input>,
    /// Added to the result, like `y`.
    #[slot(like(y))]
    addend: Option<Input>,
    /// The scale of an FP8 `x`, one f32. Absent means 1.
    #[slot(single)]
    x_scale: Option<Input>,
    /// That of an FP8 `weight`.
    #[slot(single)]
    weight_scale: Option<Input>,
    /// Multiplies the product; 1 by default.
    #[slot(default(1.0, Finite))]
    alpha: f64,
    /// Lets FP8 tensor cores keep their short sum to the end, and not add it to an f32 every few terms.
    fast_accumulation: bool,
}

fn check(p: &Problem) -> Result<()> {
    let dtype = p.layout(X).dtype();
    if DType::FP8.contains(&dtype) {
        return rules::dtype(p, WEIGHT, DType::FP8);
    }
    rules::dtype(p, WEIGHT, &[dtype])?;
    rules::dtype(p, Y, &[dtype, DType::F32])?;
    match [X_SCALE, WEIGHT_SCALE, FAST_ACCUMULATION].into_iter().find(|&slot| p.has(slot)) {
        Some(slot) => Err(p.invalid(format!("{slot} is set, but needs {X} to be FP8, not {dtype}"))),
        None => Ok(()),
    }
}
