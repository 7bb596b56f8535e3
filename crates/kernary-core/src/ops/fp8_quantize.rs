//! [`Fp8Quantize`] and its slots.

use super::{fp8, rules};
use crate::backend::Problem;
use crate::compose::fp8::quantize as program;
use crate::{DType, Result, op};

/// Scales matrices by one power of two and rounds them to FP8, as they lie and transposed: `x ≈ scale · codes`.
///
/// Nothing saturates. `scale` is the least power of two from 2⁻⁶⁰ on at which every value fits, and at which every 256th
/// row would still fit if it were 4 times as large in E4M3, or 64 times in E5M2. So a kernel can guess it from those
/// rows and read the rest once, and cast again only after an outlier. If a value is not finite, `scale` and the codes
/// are NaN.
///
/// ```
/// use kernary::ops::{Fp8Dequantize, Fp8Quantize};
/// use kernary::{DType, Layout};
///
/// let dev = kernary::best()?;
/// let (x, mut scale) = (dev.upload(&[1.0f32, -3.1, 1000.0], &[1, 3])?, dev.upload(&[0.0f32], &[])?);
/// let (mut codes, mut y) = (dev.zeros(Layout::new(DType::E4m3, &[1, 3])?)?, dev.zeros(x.layout())?);
/// dev.run(Fp8Quantize::new([&x], &mut scale).codes([&mut codes]))?;
/// dev.run(Fp8Dequantize::new(&codes, &mut y).scale(&scale))?;
/// assert_eq!(dev.download::<f32>(&y)?, [1.0, -3.0, 1024.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("fp8_quantize", check, program)]
pub struct Fp8Quantize {
    /// The matrices, each `[rows, n]` of T.
    x: Vec<Input>,
    /// Receives the one f32 that they share.
    #[slot(single)]
    scale: Output,
    /// Receive the codes, in E4M3 or E5M2, each with the shape of its matrix.
    codes: Option<Vec<Output>>,
    /// Receive the same codes as `[n, rows]`, with zeros up to a multiple of 16 rows.
    transposed: Option<Vec<Output>>,
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, X, DType::FLOATS)?;
    rules::dtype(p, X, p.dtype(X).as_slice())?;
    if let Some(other) = p.operands(X).iter().map(|x| x.layout.shape()).find(|shape| shape.len() != 2) {
        return Err(
            p.invalid(format!("{X} holds a tensor of shape {other:?}, but each must have 2 dimensions"))
        );
    }
    let format = p.dtype(CODES).or(p.dtype(TRANSPOSED));
    let format = format.ok_or_else(|| p.invalid(format!("{CODES} or {TRANSPOSED} must hold a tensor")))?;
    for slot in [CODES, TRANSPOSED] {
        rules::dtype(p, slot, DType::FP8)?;
        rules::dtype(p, slot, &[format])?;
    }
    rules::parallel_list(p, CODES, X, |_| false)?;
    fp8::require_transposed(p, TRANSPOSED, X)
}
