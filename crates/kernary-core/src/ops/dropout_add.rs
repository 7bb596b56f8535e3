//! [`DropoutAdd`] and its slots.

use super::norm_formulas::times;
use crate::op;

/// Dropout by a given mask, and the sum that follows it: `y = scale · x · mask + addend`, in any mix of float dtypes.
///
/// With the gradient of `y` as `x` and no `addend`, it gives the gradient of `x`.
#[op("dropout_add", formula)]
pub struct DropoutAdd {
    /// The input, `[.., n]`.
    #[slot(rows)]
    x: Input,
    /// The result, with the shape of `x`.
    #[slot(floats, shape(All(x)))]
    y: Output,
    /// A byte for each element: 1 to keep it and 0 to drop it. Absent means ones.
    #[slot(dtypes(U8), shape(All(x)))]
    mask: Option<Input>,
    /// What is added, with the shape of `x`.
    #[slot(floats, shape(All(x)))]
    addend: Option<Input>,
    /// 1 by default, and `1 / (1 − p)` for dropout.
    #[slot(default(1.0, Finite))]
    scale: f64,
}

fn formula(op: Terms<'_>) {
    let kept = times(op.x, op.mask) * op.scale;
    op.y.set(op.addend.map_or(kept, |addend| kept + addend));
}
