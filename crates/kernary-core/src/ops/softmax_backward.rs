//! The slots of [`SoftmaxBackward`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The result of the forward pass, `[.., n]` of T.
pub const Y: Slot = Slot::input(0, "y");
/// Its gradient, like `y`.
pub const DY: Slot = Slot::input(1, "dy");
/// The gradient of the input, like `y`.
pub const DX: Slot = Slot::output(2, "dx");
/// Whether `y` is a log-softmax.
pub const LOG: Slot = Slot::flag(3, "log");

/// The op's definition.
pub static OP: OpDef = OpDef::new("softmax_backward", &[Y, DY, DX, LOG], check);

builder! {
    /// The gradient of [`Softmax`](super::Softmax), from its result.
    ///
    /// `dx = y · (dy − Σ dy·y)`, or with `log`, `dx = dy − exp(y) · Σ dy`.
    SoftmaxBackward
}

impl<'a> SoftmaxBackward<'a> {
    /// Writes the gradient to `dx`.
    pub fn new(y: impl Into<Input<'a>>, dy: impl Into<Input<'a>>, dx: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(Y, y).input(DY, dy).output(DX, dx))
    }

    /// Whether `y` is a log-softmax.
    pub fn log(self, log: bool) -> Self {
        Self(self.0.integer(LOG, log.into()))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, Y)?.alike(p, &[DY, DX])
}
