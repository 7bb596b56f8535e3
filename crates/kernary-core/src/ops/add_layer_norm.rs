//! [`AddLayerNorm`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// A residual connection and the [`LayerNorm`](super::LayerNorm) that follows it, in one pass.
///
/// `sum = residual + branch_scale · x`, rounded once to T, and `y` is the norm of that rounded sum.
#[op("add_layer_norm", formula)]
pub struct AddLayerNorm {
    /// The output of a block's branch, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The residual stream, like `x`.
    #[slot(like(x))]
    residual: Input,
    /// Receives the new residual stream, like `x`.
    #[slot(like(x))]
    sum: Output,
    /// Receives its norm, like `x`.
    #[slot(like(x))]
    y: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Multiplies `x` in the sum: 1 by default, `residual_multiplier` for Granite.
    #[slot(default(1.0, Finite))]
    branch_scale: f64,
    /// A bias for each column, `[n]` of T or f32. Absent means zeros.
    #[slot(per_column(x))]
    bias: Option<Input>,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
}

fn formula(op: Terms<'_>) {
    let sum = (op.residual + op.branch_scale * op.x).rounded(op.x.dtype());
    op.sum.set(sum);
    op.y.set(Standardized::new(sum, op.eps, op.weight).result(op.bias));
}
