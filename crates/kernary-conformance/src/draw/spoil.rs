//! Changes to a drawn case, after which a kernel may refuse it, or every kernel must.

use kernary_core::DType::{I32, U8};
use kernary_core::backend::{Domain, Slot, SlotKind};
use kernary_core::ops::{cross_entropy, expert_routing, rescale, rope, top_k};

use super::dice::Dice;
use crate::case::{Case, is_written};
use crate::spec::{Spec, tensor};

/// Changes one of the tensors that `fits`, if there is one.
fn change_one(
    mut case: Case,
    dice: &Dice,
    fits: impl Fn(Slot, &Spec) -> bool,
    change: impl FnOnce(Slot, Spec) -> Spec,
) -> Option<Case> {
    let all = case.tensors.iter_mut().flat_map(|(slot, specs)| specs.iter_mut().map(|spec| (*slot, spec)));
    let mut fitting: Vec<_> = all.filter(|(slot, spec)| !spec.packed && fits(*slot, spec)).collect();
    let (slot, spec) = (!fitting.is_empty()).then(|| fitting.swap_remove(dice.within(0..fitting.len())))?;
    *spec = change(slot, spec.clone());
    Some(case)
}

fn has_several(_: Slot, spec: &Spec) -> bool {
    spec.layout.len() > 1
}

/// Gives a stride of 0 to a dimension of several elements.
fn broadcast(spec: Spec, dice: &Dice) -> Spec {
    let (shape, mut strides) = (spec.layout.shape(), spec.layout.strides().to_vec());
    strides[dice.pick(&Vec::from_iter((0..shape.len()).filter(|&dim| shape[dim] > 1)))] = 0;
    spec.strides(&strides)
}

/// Permutes or spreads one tensor, or broadcasts an input.
pub(super) fn scatter_one(case: Case, dice: &Dice) -> Case {
    let scatter = |slot, spec| match !is_written(slot) && dice.one_in(2) {
        true => broadcast(spec, dice),
        false => dice.permuted(spec, 0),
    };
    change_one(case.clone(), dice, has_several, scatter).unwrap_or(case)
}

/// Breaks a rule that holds on every backend.
pub(super) fn invalidate(case: Case, dice: &Dice) -> Case {
    type Mistake = fn(Case, &Dice) -> Option<Case>;
    const MISTAKES: &[(&str, Mistake)] = &[
        ("invalid-missing", missing),
        ("invalid-dtype", wrong_dtype),
        ("invalid-shape", wrong_shape),
        ("invalid-overlap", |case, dice| {
            let fits = |slot, spec: &Spec| is_written(slot) && has_several(slot, spec);
            change_one(case, dice, fits, |_, spec| broadcast(spec, dice))
        }),
        ("invalid-option", wrong_option),
    ];
    // Every op has a required slot, so this ends.
    loop {
        let (name, mistake) = dice.pick(MISTAKES);
        if let Some(case) = mistake(case.clone(), dice) {
            return Case { is_invalid: true, ..case.named(name) };
        }
    }
}

fn missing(mut case: Case, dice: &Dice) -> Option<Case> {
    let slot = dice.pick(&Vec::from_iter(case.op.slots().iter().copied().filter(Slot::is_required)));
    case.tensors.retain(|(other, _)| *other != slot);
    Some(case)
}

fn wrong_dtype(case: Case, dice: &Dice) -> Option<Case> {
    let retype = |_, spec: Spec| {
        let dtype = if spec.layout.dtype() == U8 { I32 } else { U8 };
        tensor(dtype, spec.layout.shape()).values(&[1.0])
    };
    change_one(case, dice, |_, _| true, retype)
}

/// An output's shape follows from the inputs, unless it is an input itself, or gives a size, or the op has none.
fn wrong_shape(case: Case, dice: &Dice) -> Option<Case> {
    const FREE: [Slot; 6] = [
        top_k::INDICES,
        cross_entropy::LOGITS_IN_PLACE,
        rope::Q_IN_PLACE,
        rope::K_IN_PLACE,
        rescale::X,
        expert_routing::ENDS,
    ];
    let has_inputs = case.specs().any(|(slot, ..)| !is_written(slot));
    let follows = |slot: Slot, spec: &Spec| {
        has_inputs && is_written(slot) && !FREE.contains(&slot) && !spec.layout.is_empty()
    };
    change_one(case, dice, follows, |_, spec| {
        let (width, leading) = spec.layout.shape().split_last().unwrap_or((&1, &[]));
        tensor(spec.layout.dtype(), &[leading, &[width + 1]].concat()).values(&[1.0])
    })
}

fn wrong_option(case: Case, dice: &Dice) -> Option<Case> {
    let slot = dice.pick(case.op.slots());
    match slot.kind() {
        SlotKind::Scalar(_, domain) => {
            let nearest = match domain {
                Domain::NonNegative => -1e-9,
                Domain::Positive | Domain::Limit => 0.0,
                Domain::Fraction => 1.001,
                Domain::Decay => 1.0,
                _ => 1e39,
            };
            Some(case.scalar(slot, dice.pick(&[nearest, f64::NAN])))
        }
        SlotKind::Choice(_) => Some(case.choice(slot, "unknown")),
        _ => None,
    }
}
