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
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The gradient of the output, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(x), needs(weight))]
    dweight: Option<Output>,
    /// Receives the gradient of the bias, `[n]` of T or f32.
    #[slot(per_column(x))]
    dbias: Option<Output>,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
}

fn formula(op: Terms<'_>) {
    op.dx.set(Standardized::new(op.x, op.eps, op.weight).gradient(op.dy, op.dweight, op.dbias));
}
