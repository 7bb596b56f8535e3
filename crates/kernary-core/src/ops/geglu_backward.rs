//! [`GegluBackward`] and its slots.

use super::Approximate;
use crate::{Call, Input, Output, op};

/// The gradients of [`Geglu`](super::Geglu).
///
/// `dgate = dy · up · gelu′(gate)` and `dup = dy · gelu(gate)`, each rounded once.
#[op("geglu_backward", formula)]
pub struct GegluBackward {
    geglu: slots![gate, up],
    swiglu_backward: slots![dy, dgate, dup],
    geglu: slots![approximate],
}

impl<'a> GegluBackward<'a> {
    /// The same for a `gate_up` and `dgate_up` of `[.., 2n]`, whose rows hold the gate's half first.
    pub fn halves(
        gate_up: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        dgate_up: impl Into<Output<'a>>,
    ) -> Self {
        let call = Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).input(DY, dy);
        Self(call.output_halves([DGATE, DUP], "dgate_up", dgate_up.into()))
    }
}

fn formula(op: Terms<'_>) {
    let [value, slope] = op.gate.gelu(op.approximate);
    op.dgate.set(op.dy * (op.up * slope));
    op.dup.set(op.dy * value);
}
