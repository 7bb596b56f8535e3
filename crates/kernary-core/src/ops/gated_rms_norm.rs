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
    rms_norm: slots![y, weight, eps, offset, casting],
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
