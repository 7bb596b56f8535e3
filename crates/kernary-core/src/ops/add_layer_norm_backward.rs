//! [`AddLayerNormBackward`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// The gradients of [`AddLayerNorm`](super::AddLayerNorm), which takes the same options.
///
/// With `g` the `dx` of [`LayerNormBackward`](super::LayerNormBackward) at `sum`, plus `dsum`:
/// `dresidual = g` and `dx = branch_scale · g`, each rounded once.
#[op("add_layer_norm_backward", formula)]
pub struct AddLayerNormBackward {
    add_rms_norm_backward: slots![sum, dy, dresidual, dsum, dx, weight, dweight, branch_scale],
    /// Receives the gradient of the bias, `[n]` of T or f32.
    #[slot(per_column(sum))]
    dbias: Option<Output>,
    add_layer_norm: slots![eps],
}

fn formula(op: Terms<'_>) {
    let through_norm = Standardized::new(op.sum, op.eps, op.weight).gradient(op.dy, op.dweight, op.dbias);
    let gradient = op.dsum.map_or(through_norm, |dsum| through_norm + dsum);
    op.dresidual.set(gradient);
    op.dx.set(op.branch_scale * gradient);
}
