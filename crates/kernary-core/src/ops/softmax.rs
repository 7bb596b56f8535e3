//! The slots of [`Softmax`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The input, `[.., n]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The result, like `x`.
pub const Y: Slot = Slot::output(1, "y");
/// Computes log-softmax.
pub const LOG: Slot = Slot::flag(2, "log");

/// The op's definition.
pub static OP: OpDef = OpDef::new("softmax", &[X, Y, LOG], check);

builder! {
    /// The softmax of each row, `y = exp(x − L)`, or with `log` its logarithm, `y = x − L`, for `L = ln Σ exp(x)`.
    ///
    /// −∞ masks an element. A row that is all masked gives NaN, as in PyTorch.
    Softmax
}

impl<'a> Softmax<'a> {
    /// Writes the softmax of `x` to `y`.
    pub fn new(x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).output(Y, y))
    }

    /// Computes log-softmax.
    pub fn log(self, log: bool) -> Self {
        Self(self.0.integer(LOG, log.into()))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, X)?.alike(p, &[Y])
}
