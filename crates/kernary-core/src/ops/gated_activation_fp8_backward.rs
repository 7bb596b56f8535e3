//! [`GatedActivationFp8Backward`] and its slots.

use super::{Activation, fp8, rules};
use crate::backend::Problem;
use crate::compose::fp8::gate_backward as program;
use crate::{Result, op};

/// [`GatedActivationBackward`](super::GatedActivationBackward) and then [`Fp8Quantize`](super::Fp8Quantize), with
/// nothing stored between. It gives what the backward products on both sides of a gate take.
#[op("gated_activation_fp8_backward", check, program)]
pub struct GatedActivationFp8Backward {
    gated_activation_fp8: slots![gate],
    /// The gradient of the output, like `gate`.
    #[slot(like(gate))]
    dy: Input,
    /// The codes of the gradient of `gate`, which like every result is first rounded to T.
    #[slot(dtypes(E4m3, E5m2), shape(All(gate)))]
    dgate: Output,
    /// Receives the scale of both gradients.
    #[slot(single)]
    gradient_scale: Output,
    /// What the activation multiplies, like `gate`.
    #[slot(like(gate), needs(dup))]
    up: Option<Input>,
    /// The codes of the gradient of `up`, like `dgate`.
    #[slot(like(dgate), needs(up))]
    dup: Option<Output>,
    /// Receives `dgate` transposed and padded.
    #[slot(dtype_of(dgate))]
    dgate_transposed: Option<Output>,
    /// Receives `dup` likewise. With `up`, set both or neither.
    #[slot(dtype_of(dgate), needs(dgate_transposed))]
    dup_transposed: Option<Output>,
    /// Receives the codes of the output again, transposed and padded.
    #[slot(dtypes(E4m3, E5m2), needs(y_scale))]
    y_transposed: Option<Output>,
    /// Receives their scale.
    #[slot(single, needs(y_transposed))]
    y_scale: Option<Output>,
    gated_activation_fp8: slots![activation],
}

fn check(p: &Problem) -> Result<()> {
    rules::needs(p, DUP_TRANSPOSED, &[UP])?;
    if p.has(UP) {
        rules::needs(p, DGATE_TRANSPOSED, &[DUP_TRANSPOSED])?;
    }
    [DGATE_TRANSPOSED, DUP_TRANSPOSED, Y_TRANSPOSED]
        .into_iter()
        .try_for_each(|slot| fp8::require_transposed(p, slot, GATE))
}
