//! The ops over lists of tensors.

use kernary_core::DType::{self, Bf16, F16, F32, I64};
use kernary_core::ops::families::Optimizer;

use super::rows::with_row_ends;
use super::{Dice, Draft};
use crate::spec::Spec;

/// A few tensors, or now and then enough for several launches.
fn shapes(dice: &Dice) -> Vec<Vec<usize>> {
    let count = dice.size(if dice.one_in(4) { dice.elements / 256 } else { 8 });
    (0..count).map(|_| dice.folded(dice.width(dice.elements / count))).collect()
}

/// In one dtype, or each in its own.
fn gradients(dice: &Dice, shapes: &[Vec<usize>]) -> Vec<Spec> {
    let dtypes = if dice.one_in(3) { DType::FLOATS.into() } else { vec![dice.float()] };
    shapes.iter().map(|shape| dice.dense(dice.pick(&dtypes), shape).normal(0.0, 0.3)).collect()
}

pub(super) fn grad_norm(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::grad_norm::*;
    let marked = |grad: Spec| {
        let width = grad.layout.shape().last().map_or(1.0, |&width| width as f64);
        with_row_ends(grad, width.sqrt())
    };
    case.list(GRADS, gradients(dice, &shapes(dice)).into_iter().map(marked));
    case.tensor(NORM, dice.dense(F32, &[]));
}

/// What both optimizers have. Returns the number of tensors.
fn step(case: &mut Draft<'_>, dice: &Dice) -> usize {
    let slots = Optimizer::of(case.op());
    let (shapes, dtype) = (shapes(dice), dice.pick(&[F32, F32, Bf16]));
    let state = || shapes.iter().map(|shape| dice.dense(dtype, shape));
    case.list(slots.params, state().map(|p| p.normal(0.0, dice.pick(&[1.0, 1.0, 0.002, 40.0, 0.0]))));
    case.list(slots.grads, gradients(dice, &shapes));
    case.list(slots.m, state().map(|m| m.normal(0.0, 0.1)));
    for &slot in &[slots.v, slots.max_v][..dice.within(1..3)] {
        case.list(slot, state().map(|v| v.uniform(1e-4, 0.01)));
    }
    let count = || dice.dense(I64, &[]).values(&[dice.pick(&[0.0, 1.0, 6.0, 1000.0])]);
    case.tensor(slots.step, count());
    if dice.one_in(2) {
        case.list(slots.tensor_steps, shapes.iter().map(|_| count()));
    }
    if dtype == F32 && dice.one_in(2) {
        // They hold numbers, since a skipped step must leave them alone.
        let copy = |shape: &Vec<usize>| {
            dice.dense(dice.pick(&[F16, Bf16]), if dice.one_in(5) { &[0] } else { shape }).normal(0.0, 1.0)
        };
        case.list(dice.pick(&[slots.copies, slots.synced_copies]), shapes.iter().map(copy));
    } else if dtype == Bf16 && case.flag(slots.stochastic_rounding) {
        case.integer(slots.seed, dice.pick(&[0, 7, -0x1234_5678_9abc]));
    }

    let (clips, skips) = (case.scalar(slots.max_grad_norm, &[1.0, 1.5]), case.flag(slots.skip_non_finite));
    if clips || skips {
        let norms: &[_] =
            if skips && dice.one_in(5) { &[f64::INFINITY, f64::NAN] } else { &[0.5, 3.0, 70.0] };
        case.tensor(slots.grad_norm, case.single(norms));
    }
    case.maybe_single(slots.lr_factor, &[0.5, 3.0]);
    case.maybe_single(slots.loss_scale_factor, &[2.0, 0.3]);
    case.scalar(slots.lr, &[0.1, 0.1, 0.5, 0.0]);
    case.scalar(slots.beta1, &[0.5, 0.95, 0.0]);
    case.scalar(slots.beta2, &[0.9, 0.99, 0.0]);
    case.scalar(slots.eps, &[1e-10, 1e-3, 0.01]);
    case.scalar(slots.weight_decay, &[0.05, 0.3, 0.0]);
    case.scalar(slots.loss_scale, &[3.0, 8.0]);
    shapes.len()
}

pub(super) fn adamw(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::adamw::*;
    step(case, dice);
    case.flag(MAXIMIZE);
}

pub(super) fn lamb(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::lamb::*;
    let count = step(case, dice);
    case.maybe(TRUST_RATIOS, dice.dense(F32, &[count]));
    case.scalar(CLIP_EPS, &[1e-6, 0.25]);
    case.scalar(MIN_TRUST, &[0.01, 0.5]);
    case.scalar(MAX_TRUST, &[0.5, 1.0, 10.0]);
    case.choice(BIAS_CORRECTION);
    for slot in [EPS_INSIDE_SQRT, ADAPT_ONLY_WITH_DECAY, NO_GRAD_AVERAGING] {
        case.flag(slot);
    }
    if dice.one_in(4) {
        let squares = dice.dense(F32, &[count, 2]).uniform(1.0, 900.0);
        case.tensor(dice.pick(&[SHARD_SQUARES, WHOLE_SQUARES]), squares);
    }
}
