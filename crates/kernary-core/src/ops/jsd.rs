//! The slots of [`Jsd`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The student's log-probabilities, `[.., V]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The teacher's log-probabilities, like `x`.
pub const LOG_TARGET: Slot = Slot::input(1, "log_target");
/// The loss: one f32.
pub const LOSS: Slot = Slot::output(2, "loss");
/// Receives the gradient of `x`, like `x`.
pub const DX: Slot = Slot::output(3, "dx").optional();
/// The gradient of the loss, like `loss`.
pub const DLOSS: Slot = Slot::input(4, "dloss").optional();
/// Marks rows to leave out with `ignore_index`: `[..]` of i32 or i64. Other values are not looked at.
pub const LABELS: Slot = Slot::input(5, "labels").optional();
/// The label of rows to leave out; −100 by default.
pub const IGNORE_INDEX: Slot = Slot::integer(6, "ignore_index", -100);
/// The teacher's share of the mixture; 0.5 by default.
pub const BETA: Slot = Slot::scalar(7, "beta", 0.5, Domain::Fraction);
/// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
pub const GRAD_SCALE: Slot = Slot::scalar(8, "grad_scale", 1.0, Domain::Finite);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("jsd", &[X, LOG_TARGET, LOSS, DX, DLOSS, LABELS, IGNORE_INDEX, BETA, GRAD_SCALE], check);

builder! {
    /// The generalized Jensen-Shannon divergence of a student from a teacher, and its gradient in the same pass.
    ///
    /// With `Q = exp(x)`, `P = exp(log_target)` and `M = β·P + (1 − β)·Q`, a row's loss is
    /// `β·KL(P‖M) + (1 − β)·KL(Q‖M)`. It is `KL(P‖Q)` for `β` 0 and `KL(Q‖P)` for `β` 1. A term whose probability
    /// is 0 is 0. The loss is the mean over the kept rows, or 0 if there are none.
    ///
    /// The gradient is `(1 − β)·Q·ln(Q/M)`, or `−P` for `β` 0, or `Q·(ln(Q/P) + 1)` for `β` 1, divided by the
    /// number of kept rows and times `grad_scale` and `dloss`. It is 0 in the other rows, whatever they hold.
    Jsd
}

impl<'a> Jsd<'a> {
    /// The loss alone, until [`dx`](Self::dx) is set.
    pub fn new(
        x: impl Into<Input<'a>>,
        log_target: impl Into<Input<'a>>,
        loss: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(LOG_TARGET, log_target).output(LOSS, loss))
    }

    /// Receives the gradient of `x`, like `x`.
    pub fn dx(self, dx: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DX, dx))
    }

    /// The gradient of the loss, like `loss`.
    pub fn dloss(self, dloss: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DLOSS, dloss))
    }

    /// Marks rows to leave out with `ignore_index`: `[..]` of i32 or i64. Other values are not looked at.
    pub fn labels(self, labels: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(LABELS, labels))
    }

    /// The label of rows to leave out; −100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self(self.0.integer(IGNORE_INDEX, ignore_index))
    }

    /// The teacher's share of the mixture; 0.5 by default.
    pub fn beta(self, beta: f64) -> Self {
        Self(self.0.scalar(BETA, beta))
    }

    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    pub fn grad_scale(self, grad_scale: f64) -> Self {
        Self(self.0.scalar(GRAD_SCALE, grad_scale))
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    x.alike(p, &[LOG_TARGET, DX])?;
    x.per_row(p, LABELS, DType::INDICES)?;
    rules::single(p, LOSS, DType::F32)?;
    rules::single(p, DLOSS, DType::F32)?;
    rules::needs(p, IGNORE_INDEX, &[LABELS])?;
    rules::needs(p, DLOSS, &[DX])?;
    rules::needs(p, GRAD_SCALE, &[DX])
}
