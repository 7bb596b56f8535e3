//! [`Swiglu`] and its slots.

use crate::{Call, Input, Output, op};

/// The gated activation of Llama: `y = silu(gate) · up`, where `silu(a) = a·σ(a)`.
///
/// `silu(gate)` is rounded to T before the product, as it is when the two are separate ops.
#[op("swiglu", formula)]
pub struct Swiglu {
    /// The input of the activation, `[.., n]` of T.
    #[slot(rows)]
    gate: Input,
    /// What the activation multiplies, like `gate`.
    #[slot(like(gate))]
    up: Input,
    /// The result, like `gate`.
    #[slot(like(gate))]
    y: Output,
}

impl<'a> Swiglu<'a> {
    /// The same for a `gate_up` of `[.., 2n]`, whose rows hold the gate and then what it multiplies.
    pub fn halves(gate_up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).output(Y, y))
    }
}

fn formula(op: Terms<'_>) {
    let [value, _] = op.gate.silu();
    op.y.set(value.rounded(op.gate.dtype()) * op.up);
}
