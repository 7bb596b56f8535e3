//! [`AddRmsNormBackward`] and its slots.

use super::Casting;
use super::norm_formulas::Rms;
use crate::op;

/// The gradients of [`AddRmsNorm`](super::AddRmsNorm), which takes the same options.
///
/// With `g` the `dx` of [`RmsNormBackward`](super::RmsNormBackward) at `sum`, plus `dsum`:
/// `dresidual = g` and `dx = branch_scale · g`, each rounded once.
#[op("add_rms_norm_backward", formula)]
pub struct AddRmsNormBackward {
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
    add_rms_norm: slots![eps, offset, casting],
}

fn formula(op: Terms<'_>) {
    let norm = Rms::new(op.sum, op.eps, op.weight, op.offset, op.casting, op.sum.dtype());
    let through_norm = norm.gradient(op.dy, op.dweight);
    let gradient = op.dsum.map_or(through_norm, |dsum| through_norm + dsum);
    op.dresidual.set(gradient);
    op.dx.set(op.branch_scale * gradient);
}
