//! [`AddLayerNormBackward`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// The gradients of [`AddLayerNorm`](super::AddLayerNorm), which takes the same options.
///
/// With `g` the `dx` of [`LayerNormBackward`](super::LayerNormBackward) at `sum`, plus `dsum`:
/// `dresidual = g` and `dx = branch_scale · g`, each rounded once.
#[op("add_layer_norm_backward", formula)]
pub struct AddLayerNormBackward {
    /// The `sum` of the forward pass, `[.., n]` of T.
    #[slot(rows)]
    sum: Input,
    /// The gradient of `y`, like `sum`.
    #[slot(like(sum))]
    dy: Input,
    /// The gradient of `residual`, like `sum`.
    #[slot(like(sum))]
    dresidual: Output,
    /// The gradient that reaches `sum` from later blocks, like `sum`.
    #[slot(like(sum))]
    dsum: Option<Input>,
    /// Receives the gradient of `x`. With no `branch_scale` it equals `dresidual`, and need not be asked for.
    #[slot(like(sum))]
    dx: Option<Output>,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(sum))]
    weight: Option<Input>,
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(sum), needs(weight))]
    dweight: Option<Output>,
    /// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
    #[slot(default(1.0, Finite), needs(dx))]
    branch_scale: f64,
    /// Receives the gradient of the bias, `[n]` of T or f32.
    #[slot(per_column(sum))]
    dbias: Option<Output>,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
}

fn formula(op: Terms<'_>) {
    let through_norm = Standardized::new(op.sum, op.eps, op.weight).gradient(op.dy, op.dweight, op.dbias);
    let gradient = op.dsum.map_or(through_norm, |dsum| through_norm + dsum);
    op.dresidual.set(gradient);
    op.dx.set(op.branch_scale * gradient);
}
