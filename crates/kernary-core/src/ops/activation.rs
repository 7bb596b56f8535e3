//! The activations that a gate may have, and what the formulas of gates share.

use super::Approximate;
use crate::formula::Float;

choices! {
    /// The function `act` of a gate.
    pub enum Activation {
        /// `a·σ(a)`.
        Silu = "silu",
        /// GELU in the form [`Approximate::None`].
        Gelu = "gelu",
        /// GELU in the form [`Approximate::Tanh`].
        GeluTanh = "gelu_tanh",
        /// `max(a, 0)²`.
        SquaredRelu = "squared_relu",
        /// `σ(a)`.
        Sigmoid = "sigmoid",
    }
}

impl Activation {
    /// The value and the slope.
    pub(crate) fn at(self, a: Float<'_>) -> [Float<'_>; 2] {
        match self {
            Self::Silu => a.silu(),
            Self::Gelu => a.gelu(Approximate::None),
            Self::GeluTanh => a.gelu(Approximate::Tanh),
            Self::SquaredRelu => [a.at_least(0.0).square(), a.at_least(0.0) * 2.0],
            Self::Sigmoid => [a.sigmoid(), a.sigmoid() * (-a).sigmoid()],
        }
    }
}

/// The options of [`GatedActivation`](super::GatedActivation).
pub(super) struct Gate<'f> {
    pub activation: Activation,
    pub limit: Float<'f>,
    pub alpha: Float<'f>,
    pub up_offset: Float<'f>,
    pub clamp_activation: bool,
}

impl<'f> Gate<'f> {
    /// The result, and its slopes by `gate` and by `up`.
    pub fn apply(self, gate: Float<'f>, up: Option<Float<'f>>) -> [Float<'f>; 3] {
        let Self { activation, limit, alpha, up_offset, clamp_activation } = self;
        let [value, slope] = activation.at(alpha * if clamp_activation { gate } else { gate.at_most(limit) });
        let value = value * (1.0 / alpha);
        let (value, clamped) = if clamp_activation { (value.at_most(limit), value) } else { (value, gate) };
        let slope = clamped.greater(limit).select(0.0, slope);
        let Some(up) = up else { return [value, slope, gate.constant(0.0)] };
        let factor = up.clamp(-limit, limit) + up_offset;
        [value * factor, slope * factor, up.abs().greater(limit).select(0.0, value)]
    }
}
