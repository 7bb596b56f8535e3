//! [`GatedRmsNorm`] and its slots.

use super::norm_formulas::Rms;
use super::{Activation, Casting};
use crate::op;

/// [`RmsNorm`](super::RmsNorm) with a gate.
///
/// `y = rms_norm(x · act(gate))` as in Mamba 2, or with `norm_before_gate` `rms_norm(x) · act(gate)` as in Qwen3-Next.
#[op("gated_rms_norm", formula)]
pub struct GatedRmsNorm {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The input of the activation, like `x`.
    #[slot(like(x))]
    gate: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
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
    let [open, _] = op.activation.at(op.gate);
    let norm = |rows| Rms::new(rows, op.eps, op.weight, op.offset, op.casting, op.x.dtype()).result();
    op.y.set(if op.norm_before_gate { norm(op.x) * open } else { norm(op.x * open) });
}
