//! [`Geglu`] and its slots.

use crate::{Call, Input, Output, op};

/// The gated activation of Gemma: `y = gelu(gate) · up`.
///
/// `gelu(gate)` is rounded to T before the product, as it is when the two are separate ops.
#[op("geglu", formula)]
pub struct Geglu {
    swiglu: slots![gate, up, y],
    /// Which GELU; [`Approximate::None`], the exact one, by default.
    approximate: Approximate,
}

impl<'a> Geglu<'a> {
    /// The same for a `gate_up` of `[.., 2n]`, whose rows hold the gate and then what it multiplies.
    pub fn halves(gate_up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).output(Y, y))
    }
}

choices! {
    /// The forms of GELU, named as in PyTorch.
    pub enum Approximate {
        /// `gelu(a) = ½·a·(1 + erf(a / √2))`.
        None = "none",
        /// `gelu(a) = ½·a·(1 + tanh(√(2/π)·(a + 0.044715·a³)))`, which Gemma uses.
        Tanh = "tanh",
    }
}

fn formula(op: Terms<'_>) {
    let [value, _] = op.gate.gelu(op.approximate);
    op.y.set(value.rounded(op.gate.dtype()) * op.up);
}
