//! [`LayerNorm`] and its slots.

use super::norm_formulas::Standardized;
use crate::op;

/// Layer normalization of each row.
///
/// `y = x̂ · weight + bias`, where `x̂ = (x − μ) / √(mean((x − μ)²) + eps)` and `μ = mean(x)`.
#[op("layer_norm", formula)]
pub struct LayerNorm {
    rms_norm: slots![x, y, weight],
    /// A bias for each column, `[n]` of T or f32. Absent means zeros.
    #[slot(per_column(x))]
    bias: Option<Input>,
    /// Added to the variance; 1e-5 by default.
    #[slot(default(1e-5, NonNegative))]
    eps: f64,
}

fn formula(op: Terms<'_>) {
    op.y.set(Standardized::new(op.x, op.eps, op.weight).result(op.bias));
}
