//! [`DytBackward`] and its slots.

use super::norm_formulas::times;
use crate::op;

/// The gradients of [`Dyt`](super::Dyt).
///
/// With `t = tanh(alpha · x)` and `a = dy · weight · (1 − t²)`: `dx = alpha · a`, `dalpha = Σ a·x` over all elements,
/// and `dweight = Σ dy·t` and `dbias = Σ dy` over the rows.
#[op("dyt_backward", formula)]
pub struct DytBackward {
    dyt: slots![x, alpha],
    layer_norm_backward: slots![dy, dx, weight],
    /// Receives the gradient of `alpha`: one element of T or f32.
    #[slot(single, dtype_of(x))]
    dalpha: Option<Output>,
    layer_norm_backward: slots![dweight, dbias],
}

fn formula(op: Terms<'_>) {
    let t = (op.alpha * op.x).tanh();
    let a = times(op.dy, op.weight) * (1.0 - t.square());
    op.dx.set(op.alpha * a);
    op.dalpha.set((a * op.x).total());
    op.dweight.set((op.dy * t).column_sum());
    op.dbias.set(op.dy.column_sum());
}
