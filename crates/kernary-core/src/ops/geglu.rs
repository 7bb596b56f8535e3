//! The slots of [`Geglu`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input of the activation, `[.., n]` of T.
pub const GATE: Slot = Slot::input(0, "gate");
/// What the activation multiplies, like `gate`.
pub const UP: Slot = Slot::input(1, "up");
/// The result, like `gate`.
pub const Y: Slot = Slot::output(2, "y");
/// Which GELU; [`Approximate::None`], the exact one, by default.
pub const APPROXIMATE: Slot = Slot::choice(3, "approximate", &["none", "tanh"]);

/// The op's definition.
pub static OP: OpDef = OpDef::new("geglu", &[GATE, UP, Y, APPROXIMATE], check);

builder! {
    /// The gated activation of Gemma: `y = gelu(gate) · up`.
    ///
    /// `gelu(gate)` is rounded to T before the product, as it is when the two are separate ops.
    Geglu
}

impl<'a> Geglu<'a> {
    /// Writes the activation to `y`.
    pub fn new(gate: impl Into<Input<'a>>, up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(GATE, gate).input(UP, up).output(Y, y))
    }

    /// The same for a `gate_up` of `[.., 2n]`, whose rows hold the gate and then what it multiplies.
    pub fn halves(gate_up: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input_halves([GATE, UP], "gate_up", gate_up.into()).output(Y, y))
    }

    /// Which GELU; [`Approximate::None`], the exact one, by default.
    pub fn approximate(self, approximate: Approximate) -> Self {
        Self(self.0.integer(APPROXIMATE, approximate as i64))
    }
}

/// The forms of GELU, named as in PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Approximate {
    /// `gelu(a) = ½·a·(1 + erf(a / √2))`.
    #[default]
    None,
    /// `gelu(a) = ½·a·(1 + tanh(√(2/π)·(a + 0.044715·a³)))`, which Gemma uses.
    Tanh,
}

impl Approximate {
    /// For backends: the form that a problem holds in `slot`.
    pub fn of(problem: &Problem, slot: Slot) -> Self {
        [Self::None, Self::Tanh][problem.integer(slot) as usize]
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, GATE)?.alike(p, &[UP, Y])
}
