//! The cross-entropies and the divergences.

use kernary_core::DType::{self, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::families::{Head, Loss};
use kernary_core::ops::linear_jsd;

use super::rows::{distribution, product_size};
use super::{Dice, Draft};
use crate::ops::tempered_heads;
use crate::spec::{Fill, Spec};

/// Sets the option, and returns the label that is ignored.
fn ignored_label(case: &mut Draft<'_>, dice: &Dice) -> f64 {
    let label = dice.pick(&[-100, -100, -1, 0, 2]);
    case.integer(Loss::of(case.op()).ignore_index, label);
    label as f64
}

/// Classes of which none, some or all are ignored, and at most how many are not.
fn labels(dice: &Dice, shape: &[usize], classes: usize, ignored: f64) -> (Spec, usize) {
    let (labels, rows) = (dice.dense(dice.pick(DType::INDICES), shape), shape.iter().product::<usize>());
    let (first, step) =
        dice.pick(&[(rows, 1), (rows, 1), (1, 2), (0, 3), (1, 3), (rows / 2, 1), (1, 7), (0, 1)]);
    let dropped = (first..rows).step_by(step);
    let labels = labels.uniform(0.0, classes as f64).with((0..rows).take(1), classes as f64 - 1.0);
    (labels.with(dropped.clone(), ignored), rows - dropped.len())
}

/// Now and then, puts an index that is out of range among these.
pub(super) fn with_a_bad_one(dice: &Dice, indices: Spec, limit: usize) -> Spec {
    let len = indices.layout.len();
    let position = (len > 0 && dice.one_in(12)).then(|| dice.within(0..len));
    indices.with(position, dice.pick(&[limit as f64 + 3.0, limit as f64, -7.0]))
}

/// The loss, in the shape `unreduced` if the reduction is none, and what scales a gradient.
fn loss(case: &mut Draft<'_>, dice: &Dice, unreduced: &[usize], has_gradient: bool) -> Option<&'static str> {
    let slots = Loss::of(case.op());
    let reduction = case.choice(slots.reduction);
    let like_loss = |case: &Draft<'_>| match reduction {
        Some("none") => dice.dense(F32, unreduced).normal(0.0, 1.0),
        _ => case.single(&[0.7, -2.0]),
    };
    case.tensor(slots.loss, like_loss(case).fill(Fill::Poison));
    if has_gradient {
        case.maybe(slots.dloss, like_loss(case));
        case.scalar(slots.grad_scale, &[1024.0, -3.0, 0.25]);
    }
    reduction
}

fn cross_entropy_options(case: &mut Draft<'_>, dice: &Dice, weights: Spec, reduction: Option<&str>) {
    let slots = Loss::of(case.op());
    // Kernels have a path for calls with none of these.
    if dice.one_in(4) {
        return;
    }
    case.maybe(slots.class_weight, weights.uniform(0.1, 2.0));
    case.scalar(slots.label_smoothing, &[0.1, 0.3, 1.0]);
    case.scalar(slots.z_loss, &[1e-3, 0.01]);
    case.scalar(slots.softcap, &[5.0, 30.0]);
    case.scalar(slots.logit_scale, &[0.125, 0.7, 2.0]);
    if reduction == Some("mean") {
        case.maybe_single(slots.divisor, &[37.0, 1000.0, -8.0, 0.0]);
    }
}

pub(super) fn cross_entropy(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::cross_entropy::*;
    let (dtype, shape, ignored) = (dice.float(), dice.row_shape(), ignored_label(case, dice));
    let (&classes, leading) = shape.split_last().expect("rows have a width");
    let logits = dice.rows(dtype, &shape).normal(dice.pick(&[0.0, -20.0]), 3.0);
    case.tensor(if dice.one_in(3) { LOGITS_IN_PLACE } else { LOGITS }, logits);
    if case.has(&[LOGITS]) && !dice.one_in(4) {
        case.tensor(DLOGITS, dice.rows(dtype, &shape));
    }
    let has_gradient = case.has(&[DLOGITS, LOGITS_IN_PLACE]);
    let reduction = loss(case, dice, leading, has_gradient);
    cross_entropy_options(case, dice, dice.dense(dice.or_f32(dtype), &[classes]), reduction);

    let (own, _) = labels(dice, leading, classes, ignored);
    // A call on part of a batch looks for bad labels in the batch alone.
    if classes > 0 && dice.one_in(4) {
        let (batch, _) = labels(dice, &dice.folded(dice.size(4096)), classes, ignored);
        case.tensor(BATCH_LABELS, with_a_bad_one(dice, batch, classes));
        case.tensor(LABELS, own);
    } else {
        case.tensor(LABELS, with_a_bad_one(dice, own, classes));
    }
    if reduction != Some("none") && dice.one_in(3) {
        case.tensor(EARLIER_LOSS, case.single(&[2.5]));
    }
    if has_gradient && dice.one_in(3) {
        case.tensor(GRADIENT_UNIT, dice.dense(F32, &[]));
    }
}

pub(super) fn linear_cross_entropy(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::linear_cross_entropy::*;
    let (dtype, [rows, classes, hidden], ignored) =
        (dice.float(), product_size(dice), ignored_label(case, dice));
    let tokens = dice.folded(rows);
    let (shape, rows) = ([&tokens[..], &[hidden]].concat(), tokens.iter().product::<usize>());
    let (labels, kept) = labels(dice, &tokens, classes, ignored);
    case.tensor(X, dice.rows(dtype, &shape));
    case.tensor(WEIGHT, dice.rows(dtype, &[classes, hidden]).normal(0.0, 2.0 / (hidden as f64).sqrt()));
    case.tensor(LABELS, with_a_bad_one(dice, labels, classes));
    case.maybe(BIAS, dice.dense(dtype, &[classes]));

    let wanted = [!dice.one_in(4), case.has(&[BIAS]) && !dice.one_in(3)];
    let accumulates = wanted.contains(&true) && case.flag(ACCUMULATE);
    let before = if accumulates { Fill::Normal(0.0, 0.02) } else { Fill::Poison };
    let gradients = [(DWEIGHT, vec![classes, hidden]), (DBIAS, vec![classes])];
    for ((slot, shape), _) in gradients.iter().zip(wanted).filter(|(_, is_wanted)| *is_wanted) {
        case.tensor(*slot, dice.rows(dice.or_f32(dtype), shape).fill(before.clone()));
    }
    if !dice.one_in(4) {
        case.tensor(DX, dice.rows(dice.or_f32(dtype), &shape));
    }
    let reduction = loss(case, dice, &tokens, case.has(&[DX, DWEIGHT, DBIAS]));
    cross_entropy_options(case, dice, dice.dense(dice.or_f32(dtype), &[classes]), reduction);

    let mut fixed = 4096 + 4 * classes;
    if dice.one_in(3) {
        let bound = dice.pick(&[kept, kept, kept + 5, rows + 1, kept / 2]);
        case.integer(MAX_KEPT_ROWS, bound as i64);
        fixed += bound * (4 * hidden + 32);
    }
    if dice.one_in(2) {
        let per_row = (classes.next_multiple_of(64) + hidden) * dtype.size() + 4 * hidden;
        let budget = fixed + per_row * rows.div_ceil(dice.pick(&[1, 2, 3, 7, 12]));
        case.integer(SCRATCH_BUDGET, if dice.one_in(12) { 100 } else { budget as i64 });
        case.case.may_refuse = true;
    }
}

pub(super) fn tempered_head(case: &mut Draft<'_>, dice: &Dice) {
    let (slots, [rows, classes, hidden]) = (Head::of(case.op()), product_size(dice));
    let (tokens, classes) = (dice.folded(rows), classes.max(1));
    case.vary(tempered_heads::full_case(case.op(), dice.float(), &tokens, hidden, classes));
    let rows = tokens.iter().product();
    if case.has(&[slots.labels]) {
        let ignored = dice.pick(&[-100, -100, -1, 0, 2]);
        let (labels, kept) = labels(dice, &tokens, classes, ignored as f64);
        case.integer(slots.ignore_index, ignored);
        case.tensor(slots.labels, with_a_bad_one(dice, labels, classes));
        if dice.one_in(3) {
            case.integer(slots.max_kept_rows, dice.pick(&[kept, kept, kept + 5, rows + 1, kept / 2]) as i64);
        }
    }
    case.scalar(slots.logit_scale, &[0.125, 0.7, 2.0]);
    case.scalar(slots.softcap, &[5.0, 30.0]);
    case.scalar(slots.temperature, &[0.6, 2.0]);
    if *case.op() == linear_jsd::OP {
        case.scalar(linear_jsd::BETA, &[0.0, 0.3, 0.9, 1.0]);
        case.scalar(linear_jsd::TEACHER_LOGIT_SCALE, &[0.125, 0.7]);
        case.scalar(linear_jsd::TEACHER_SOFTCAP, &[5.0, 30.0]);
    }
    if dice.one_in(2) {
        case.case =
            tempered_heads::in_chunks(case.case.clone(), rows, dice.pick(&[1, 2, 3, 7, 12])).may_refuse();
    }
}

/// The student, the teacher, the loss and its gradient. Returns the shape.
fn divergence(case: &mut Draft<'_>, dice: &Dice, [x, target, dx]: [Slot; 3], is_log: bool) -> Vec<usize> {
    let (dtype, shape) = (dice.float(), dice.row_shape());
    let student = distribution(dice.rows(dtype, &shape), true);
    case.tensor(x, super::rows::with_row_ends(student, -2.0));
    case.tensor(target, distribution(dice.rows(dtype, &shape), is_log));
    if !dice.one_in(4) {
        case.tensor(dx, dice.rows(dtype, &shape));
    }
    loss(case, dice, &shape, case.has(&[dx]));
    shape
}

pub(super) fn kl_div(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::kl_div::*;
    let is_log = case.flag(LOG_TARGET);
    divergence(case, dice, [X, TARGET, DX], is_log);
}

pub(super) fn jsd(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::jsd::*;
    let shape = divergence(case, dice, [X, LOG_TARGET, DX], true);
    case.scalar(BETA, &[0.0, 0.3, 0.9, 1.0]);
    if dice.one_in(2) {
        let ignored = ignored_label(case, dice);
        case.tensor(LABELS, labels(dice, &shape[..shape.len() - 1], 1000, ignored).0);
    }
}
