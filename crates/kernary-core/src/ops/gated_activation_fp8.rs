//! [`GatedActivationFp8`] and its slots.

use super::Activation;
use crate::compose::fp8::gate as program;
use crate::op;

/// [`GatedActivation`](super::GatedActivation) and then [`Fp8Quantize`](super::Fp8Quantize), with nothing stored between.
#[op("gated_activation_fp8", program)]
pub struct GatedActivationFp8 {
    /// The input of the activation, `[rows, n]` of T.
    #[slot(floats, rank(2))]
    gate: Input,
    /// The codes of the result, which is first rounded to T.
    #[slot(dtypes(E4m3, E5m2), shape(All(gate)))]
    y: Output,
    /// Receives their scale.
    #[slot(single)]
    y_scale: Output,
    /// What the activation multiplies, like `gate`.
    #[slot(like(gate))]
    up: Option<Input>,
    /// The function; [`Activation::Silu`] by default.
    activation: Activation,
}
