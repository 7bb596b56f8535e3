//! [`Jsd`] and its slots.

use super::KlReduction;
use super::divergence::{Kept, upstream, weighted};
use crate::{DType, op};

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
    // Everything is relative to the larger probability, so the mixture neither underflows nor meets ∞ − ∞.
    let is_q_less = op.x.less(op.log_target);
    let top = is_q_less.select(op.log_target, op.x).at_least(f64::from(f32::MIN));
    let (ln_q, ln_p, scale) = (op.x - top, op.log_target - top, top.exp());
    let ratio = (ln_q + ln_p).exp();

    // At either end of `beta` the mixture is one of the two, and the other's divergence from it counts in full.
    let (beta, rest) = (op.beta.rounded(DType::F32), 1.0 - op.beta);
    let (is_forward, is_reverse) = (beta.equals(0.0), rest.equals(0.0));
    let q = is_reverse.select(1.0, rest) * is_q_less.select(ratio, 1.0);
    let p = is_forward.select(1.0, beta) * is_q_less.select(1.0, ratio);
    let ln_m = is_forward.select(ln_q, is_reverse.select(ln_p, (q + p).ln()));
    let (q, p) = (q * scale, p * scale);
    let student = weighted(q, ln_q - ln_m);
    let slope = student + is_reverse.select(1.0, 0.0) * q - is_forward.select(1.0, 0.0) * p;

    let kept = Kept::new(op.x, op.labels, op.ignore_index);
    let (loss, factor) =
        KlReduction::BatchMean.apply(kept.only(student + weighted(p, ln_p - ln_m)), kept.count);
    op.loss.set(loss);
    op.dx.set(kept.only(slope * upstream(factor, op.grad_scale, op.dloss)));
}
