//! [`Jsd`] and its slots.

use super::KlReduction;
use super::divergence::{Kept, jensen_shannon, upstream};
use crate::op;

/// The generalized Jensen-Shannon divergence of a student from a teacher, and its gradient in the same pass.
///
/// With `Q = exp(x)`, `P = exp(log_target)` and `M = β·P + (1 − β)·Q`, a row's loss is
/// `β·KL(P‖M) + (1 − β)·KL(Q‖M)`. It is `KL(P‖Q)` for `β` 0 and `KL(Q‖P)` for `β` 1. A term whose probability
/// is 0 is 0. The loss is the mean over the kept rows, or 0 if there are none.
///
/// The gradient is `(1 − β)·Q·ln(Q/M)`, or `−P` for `β` 0, or `Q·(ln(Q/P) + 1)` for `β` 1, divided by the
/// number of kept rows and times `grad_scale` and `dloss`. It is 0 in the other rows, whatever they hold.
#[op("jsd", formula)]
pub struct Jsd {
    /// The student's log-probabilities, `[.., V]` of T.
    #[slot(rows)]
    x: Input,
    /// The teacher's log-probabilities, like `x`.
    #[slot(like(x))]
    log_target: Input,
    /// The loss: one f32.
    #[slot(single)]
    loss: Output,
    /// Receives the gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Option<Output>,
    /// The gradient of the loss, like `loss`.
    #[slot(single, needs(dx))]
    dloss: Option<Input>,
    /// Marks rows to leave out with `ignore_index`: `[..]` of i32 or i64. Other values are not looked at.
    #[slot(labels(x))]
    labels: Option<Input>,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100), needs(labels))]
    ignore_index: i64,
    /// The teacher's share of the mixture; 0.5 by default.
    #[slot(default(0.5, Fraction))]
    beta: f64,
    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    #[slot(default(1.0, Finite), needs(dx))]
    grad_scale: f64,
}

fn formula(op: Terms<'_>) {
    let [losses, slope] = jensen_shannon(op.x, op.log_target, op.beta);
    let kept = Kept::new(op.x, op.labels, op.ignore_index);
    let (loss, factor) = KlReduction::BatchMean.apply(kept.only(losses), kept.count);
    op.loss.set(loss);
    op.dx.set(kept.only(slope * upstream(factor, op.grad_scale, op.dloss)));
}
