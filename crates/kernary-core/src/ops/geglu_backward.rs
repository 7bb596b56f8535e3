//! The slots of [`GegluBackward`].

use super::Approximate;
use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input of the activation, `[.., n]` of T.
pub const GATE: Slot = Slot::input(0, "gate");
/// What the activation multiplies, like `gate`.
pub const UP: Slot = Slot::input(1, "up");
/// The gradient of the output, like `gate`.
pub const DY: Slot = Slot::input(2, "dy");
/// The gradient of `gate`.
pub const DGATE: Slot = Slot::output(3, "dgate");
/// The gradient of `up`.
pub const DUP: Slot = Slot::output(4, "dup");
/// Which GELU; [`Approximate::None`], the exact one, by default.
pub const APPROXIMATE: Slot = Slot::choice(5, "approximate", &["none", "tanh"]);

/// The op's definition.
pub static OP: OpDef = OpDef::new("geglu_backward", &[GATE, UP, DY, DGATE, DUP, APPROXIMATE], check);

builder! {
    /// The gradients of [`Geglu`](super::Geglu).
    ///
    /// `dgate = dy · up · gelu′(gate)` and `dup = dy · gelu(gate)`, each rounded once.
    GegluBackward
}

impl<'a> GegluBackward<'a> {
    /// Writes both gradients.
    pub fn new(
        gate: impl Into<Input<'a>>,
        up: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        dgate: impl Into<Output<'a>>,
        dup: impl Into<Output<'a>>,
    ) -> Self {
        Self(
            Call::new(&OP)
                .input(GATE, gate)
                .input(UP, up)
                .input(DY, dy)
                .output(DGATE, dgate)
                .output(DUP, dup),
        )
    }

    /// The same for a `gate_up` and `dgate_up` of `[.., 2n]`, whose rows hold the gate's half first.
    pub fn halves(
        gate_up: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        dgate_up: impl Into<Output<'a>>,
    ) -> Self {
        let call = Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).input(DY, dy);
        Self(call.output_halves([DGATE, DUP], "dgate_up", dgate_up.into()))
    }

    /// Which GELU; [`Approximate::None`], the exact one, by default.
    pub fn approximate(self, approximate: Approximate) -> Self {
        Self(self.0.integer(APPROXIMATE, approximate as i64))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, GATE)?.alike(p, &[UP, DY, DGATE, DUP])
}
