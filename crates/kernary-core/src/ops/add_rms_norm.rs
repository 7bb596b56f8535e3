//! [`AddRmsNorm`] and its slots.

use super::Casting;
use super::norm_formulas::Rms;
use crate::op;

/// A residual connection and the [`RmsNorm`](super::RmsNorm) that follows it, in one pass.
///
/// `sum = residual + branch_scale · x`, rounded once to T, and `y` is the norm of that rounded sum.
#[op("add_rms_norm", formula)]
pub struct AddRmsNorm {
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
    rms_norm: slots![eps, offset, casting],
}

fn formula(op: Terms<'_>) {
    let sum = (op.residual + op.branch_scale * op.x).rounded(op.x.dtype());
    op.sum.set(sum);
    op.y.set(Rms::new(sum, op.eps, op.weight, op.offset, op.casting, op.x.dtype()).result());
}
