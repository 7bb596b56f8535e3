//! [`AddLayerNorm`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// A residual connection and the [`LayerNorm`](super::LayerNorm) that follows it, in one pass.
///
/// `sum = residual + branch_scale · x`, rounded once to T, and `y` is the norm of that rounded sum.
#[op("add_layer_norm", formula)]
pub struct AddLayerNorm {
    add_rms_norm: slots![x, residual, sum, y, weight, branch_scale],
    layer_norm: slots![bias, eps],
}

fn formula(op: Terms<'_>) {
    let sum = (op.residual + op.branch_scale * op.x).rounded(op.x.dtype());
    op.sum.set(sum);
    op.y.set(Standardized::new(sum, op.eps, op.weight).result(op.bias));
}
