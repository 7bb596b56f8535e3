//! [`SwigluBackward`] and its slots.

use crate::{Call, Input, Output, op};

/// The gradients of [`Swiglu`](super::Swiglu).
///
/// `dgate = dy · up · σ(gate) · (1 + gate·(1 − σ(gate)))` and `dup = dy · silu(gate)`, each rounded once.
#[op("swiglu_backward", formula)]
pub struct SwigluBackward {
    swiglu: slots![gate, up],
    /// The gradient of the output, like `gate`.
    #[slot(like(gate))]
    dy: Input,
    /// The gradient of `gate`.
    #[slot(like(gate))]
    dgate: Output,
    /// The gradient of `up`.
    #[slot(like(gate))]
    dup: Output,
}

impl<'a> SwigluBackward<'a> {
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
    let [value, slope] = op.gate.silu();
    op.dgate.set(op.dy * (op.up * slope));
    op.dup.set(op.dy * value);
}
