//! [`GatedRmsNormBackward`] and its slots.

use super::norm_formulas::Rms;
use super::{Activation, Casting};
use crate::op;

/// The gradients of [`GatedRmsNorm`](super::GatedRmsNorm), which takes the same options.
#[op("gated_rms_norm_backward", formula)]
pub struct GatedRmsNormBackward {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The input of the activation, like `x`.
    #[slot(like(x))]
    gate: Input,
    /// The gradient of the output, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`.
    #[slot(like(x))]
    dx: Output,
    /// The gradient of `gate`.
    #[slot(like(x))]
    dgate: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(x), needs(weight))]
    dweight: Option<Output>,
    /// Added to the mean square; 1e-6 by default.
    #[slot(default(1e-6, NonNegative))]
    eps: f64,
    /// Added to `weight`; 0 by default.
    #[slot(default(0.0, Finite), needs(weight))]
    offset: f64,
    /// Where 16-bit data is rounded; [`Casting::Llama`] by default.
    casting: Casting,
    /// The function `act`; [`Activation::Silu`] by default.
    activation: Activation,
    /// Gates the norm's result, and not its input.
    norm_before_gate: bool,
}

fn formula(op: Terms<'_>) {
    let [open, slope] = op.activation.at(op.gate);
    let rows = if op.norm_before_gate { op.x } else { op.x * open };
    let norm = Rms::new(rows, op.eps, op.weight, op.offset, op.casting, op.x.dtype());
    if op.norm_before_gate {
        op.dx.set(norm.gradient(op.dy * open, op.dweight));
        op.dgate.set(op.dy * norm.result() * slope);
    } else {
        let drows = norm.gradient(op.dy, op.dweight);
        op.dx.set(drows * open);
        op.dgate.set(drows * op.x * slope);
    }
}
