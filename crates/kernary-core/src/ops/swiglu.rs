//! The slots of [`Swiglu`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input of the activation, `[.., n]` of T.
pub const GATE: Slot = Slot::input(0, "gate");
/// What the activation multiplies, like `gate`.
pub const UP: Slot = Slot::input(1, "up");
/// The result, like `gate`.
pub const Y: Slot = Slot::output(2, "y");

/// The op's definition.
pub static OP: OpDef = OpDef::new("swiglu", &[GATE, UP, Y], check);

builder! {
    /// The gated activation of Llama: `y = silu(gate) · up`, where `silu(a) = a·σ(a)`.
    ///
    /// `silu(gate)` is rounded to T before the product, as it is when the two are separate ops.
    Swiglu
}

impl<'a> Swiglu<'a> {
    /// Writes the activation to `y`.
    pub fn new(gate: impl Into<Input<'a>>, up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(GATE, gate).input(UP, up).output(Y, y))
    }

    /// The same for a `gate_up` of `[.., 2n]`, whose rows hold the gate and then what it multiplies.
    pub fn halves(gate_up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).output(Y, y))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, GATE)?.alike(p, &[UP, Y])
}
