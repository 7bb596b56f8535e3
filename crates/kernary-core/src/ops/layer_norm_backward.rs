//! [`LayerNormBackward`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// The gradients of [`LayerNorm`](super::LayerNorm).
///
/// With `ρ = 1 / √(mean((x − μ)²) + eps)`, `x̂ = (x − μ)·ρ` and `a = dy · weight`:
/// `dx = ρ · (a − mean(a) − x̂ · mean(a·x̂))`, `dweight = Σ dy·x̂` and `dbias = Σ dy` over the rows.
/// `μ` and `ρ` are computed again, so the forward pass saves nothing.
#[op("layer_norm_backward", formula)]
pub struct LayerNormBackward {
    layer_norm: slots![x],
    rms_norm_backward: slots![dy, dx, weight, dweight],
    /// Receives the gradient of the bias, `[n]` of T or f32.
    #[slot(per_column(x))]
    dbias: Option<Output>,
    layer_norm: slots![eps],
}

fn formula(op: Terms<'_>) {
    op.dx.set(Standardized::new(op.x, op.eps, op.weight).gradient(op.dy, op.dweight, op.dbias));
}
