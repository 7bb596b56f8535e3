//! [`DytBackward`] and its slots.

use super::norm_formulas::times;
use crate::op;

/// The gradients of [`Dyt`](super::Dyt).
///
/// With `t = tanh(alpha · x)` and `a = dy · weight · (1 − t²)`: `dx = alpha · a`, `dalpha = Σ a·x` over all elements,
/// and `dweight = Σ dy·t` and `dbias = Σ dy` over the rows.
#[op("dyt_backward", formula)]
pub struct DytBackward {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The steepness: one element of T or f32.
    #[slot(single, dtype_of(x))]
    alpha: Input,
    /// The gradient of the result, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Receives the gradient of `alpha`: one element of T or f32.
    #[slot(single, dtype_of(x))]
    dalpha: Option<Output>,
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(x), needs(weight))]
    dweight: Option<Output>,
    /// Receives the gradient of the bias, `[n]` of T or f32.
    #[slot(per_column(x))]
    dbias: Option<Output>,
}

fn formula(op: Terms<'_>) {
    let t = (op.alpha * op.x).tanh();
    let a = times(op.dy, op.weight) * (1.0 - t.square());
    op.dx.set(op.alpha * a);
    op.dalpha.set((a * op.x).total());
    op.dweight.set((op.dy * t).column_sum());
    op.dbias.set(op.dy.column_sum());
}
