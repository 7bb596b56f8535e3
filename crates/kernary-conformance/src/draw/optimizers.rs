//! The ops over lists of tensors.

use kernary_core::DType::{self, Bf16, F16, F32, I64};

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
    let marked = |grad: Spec| {
        let width = grad.layout.shape().last().map_or(1.0, |&width| width as f64);
        with_row_ends(grad, width.sqrt())
    };
    case.list("grads", gradients(dice, &shapes(dice)).into_iter().map(marked));
    case.tensor("norm", dice.dense(F32, &[]));
}

/// What both optimizers have. Returns the number of tensors.
fn step(case: &mut Draft<'_>, dice: &Dice) -> usize {
    let (shapes, dtype) = (shapes(dice), dice.pick(&[F32, F32, Bf16]));
    let state = || shapes.iter().map(|shape| dice.dense(dtype, shape));
    case.list("params", state().map(|p| p.normal(0.0, dice.pick(&[1.0, 1.0, 0.002, 40.0, 0.0]))));
    case.list("grads", gradients(dice, &shapes));
    case.list("m", state().map(|m| m.normal(0.0, 0.1)));
    for name in &["v", "max_v"][..dice.within(1..3)] {
        case.list(name, state().map(|v| v.uniform(1e-4, 0.01)));
    }
    let count = || dice.dense(I64, &[]).values(&[dice.pick(&[0.0, 1.0, 6.0, 1000.0])]);
    case.tensor("step", count());
    if dice.one_in(2) {
        case.list("tensor_steps", shapes.iter().map(|_| count()));
    }
    if dtype == F32 && dice.one_in(2) {
        // They hold numbers, since a skipped step must leave them alone.
        let copy = |shape: &Vec<usize>| {
            dice.dense(dice.pick(&[F16, Bf16]), if dice.one_in(5) { &[0] } else { shape }).normal(0.0, 1.0)
        };
        case.list(dice.pick(&["copies", "synced_copies"]), shapes.iter().map(copy));
    } else if dtype == Bf16 && case.flag("stochastic_rounding") {
        case.integer("seed", dice.pick(&[0, 7, -0x1234_5678_9abc]));
    }

    let (clips, skips) = (case.scalar("max_grad_norm", &[1.0, 1.5]), case.flag("skip_non_finite"));
    if clips || skips {
        let norms: &[_] =
            if skips && dice.one_in(5) { &[f64::INFINITY, f64::NAN] } else { &[0.5, 3.0, 70.0] };
        case.tensor("grad_norm", case.single(norms));
    }
    case.maybe_single("lr_factor", &[0.5, 3.0]);
    case.maybe_single("loss_scale_factor", &[2.0, 0.3]);
    case.scalar("lr", &[0.1, 0.1, 0.5, 0.0]);
    case.scalar("beta1", &[0.5, 0.95, 0.0]);
    case.scalar("beta2", &[0.9, 0.99, 0.0]);
    case.scalar("eps", &[1e-10, 1e-3, 0.01]);
    case.scalar("weight_decay", &[0.05, 0.3, 0.0]);
    case.scalar("loss_scale", &[3.0, 8.0]);
    shapes.len()
}

pub(super) fn adamw(case: &mut Draft<'_>, dice: &Dice) {
    step(case, dice);
    case.flag("maximize");
}

pub(super) fn lamb(case: &mut Draft<'_>, dice: &Dice) {
    let count = step(case, dice);
    case.maybe("trust_ratios", dice.dense(F32, &[count]));
    case.scalar("clip_eps", &[1e-6, 0.25]);
    case.scalar("min_trust", &[0.01, 0.5]);
    case.scalar("max_trust", &[0.5, 1.0, 10.0]);
    case.choice("bias_correction");
    for name in ["eps_inside_sqrt", "adapt_only_with_decay", "no_grad_averaging"] {
        case.flag(name);
    }
    if dice.one_in(4) {
        let squares = dice.dense(F32, &[count, 2]).uniform(1.0, 900.0);
        case.tensor(dice.pick(&["shard_squares", "whole_squares"]), squares);
    }
}
