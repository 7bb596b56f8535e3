//! [`GatedRmsNormBackward`] and its slots.

use super::norm_formulas::Rms;
use super::{Activation, Casting};
use crate::op;

/// The gradients of [`GatedRmsNorm`](super::GatedRmsNorm), which takes the same options.
#[op("gated_rms_norm_backward", formula)]
pub struct GatedRmsNormBackward {
    gated_rms_norm: slots![x, gate],
    rms_norm_backward: slots![dy, dx],
    /// The gradient of `gate`.
    #[slot(like(x))]
    dgate: Output,
    gated_rms_norm: slots![weight],
    rms_norm_backward: slots![dweight, eps],
    gated_rms_norm: slots![offset, casting, activation, norm_before_gate],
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
