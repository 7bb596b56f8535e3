//! A case while it is drawn.

use kernary_core::DType::F32;
use kernary_core::backend::{OpDef, Slot, SlotKind};

use super::dice::Dice;
use crate::case::Case;
use crate::spec::Spec;

/// A slot of the op's family that does not [exist](Slot::exists) in the op is left unset.
pub(super) struct Draft<'a> {
    pub(super) case: Case,
    dice: &'a Dice,
}

impl<'a> Draft<'a> {
    pub(super) fn new(op: &'static OpDef, dice: &'a Dice) -> Self {
        Self { case: Case::new(op), dice }
    }

    pub(super) fn op(&self) -> &'static OpDef {
        self.case.op
    }

    fn change(&mut self, slot: Slot, change: impl FnOnce(Case) -> Case) {
        if slot.exists() {
            let blank = Case::new(self.op());
            self.case = change(std::mem::replace(&mut self.case, blank));
        }
    }

    /// Starts from a written case. Each tensor moves to a drawn place, and some that may be left out are.
    pub(super) fn vary(&mut self, case: Case) {
        let (dice, op) = (self.dice, case.op);
        self.case = case;
        for (slot, specs) in &mut self.case.tensors {
            let (spec, is_matrix) = (&mut specs[0], op.rule(*slot).declared_dtypes().0.is_some());
            let place = if is_matrix && dice.one_in(3) { Dice::rows } else { Dice::dense };
            let placed = place(dice, spec.layout.dtype(), spec.layout.shape());
            (spec.layout, spec.offset) = (placed.layout, placed.offset);
        }
        let all = self.case.tensors.clone();
        self.case.tensors.retain(|(slot, _)| slot.is_required() || !dice.one_in(3));
        // What needs company that is gone goes too, or if it cannot, gets it back.
        for (slot, _) in all.iter().rev().chain(&all) {
            let needs = op.rule(*slot).declared_needs();
            if self.has(&[*slot]) && !needs.is_empty() && !self.has(needs) {
                match all.iter().find(|(other, _)| *other == needs[0] && slot.is_required()) {
                    Some((other, specs)) => self.list(*other, specs.clone()),
                    None => self.case.tensors.retain(|(other, _)| other != slot),
                }
            }
        }
    }

    /// Whether one of these slots holds tensors.
    pub(super) fn has(&self, slots: &[Slot]) -> bool {
        self.case.tensors.iter().any(|(slot, _)| slots.contains(slot))
    }

    pub(super) fn list(&mut self, slot: Slot, specs: impl IntoIterator<Item = Spec>) {
        self.change(slot, |case| case.list(slot, specs));
    }

    pub(super) fn tensor(&mut self, slot: Slot, spec: Spec) {
        self.list(slot, [spec]);
    }

    /// A tensor of its own in each of `slots`.
    pub(super) fn each(&mut self, slots: &[Slot], spec: impl Fn() -> Spec) {
        slots.iter().for_each(|&slot| self.tensor(slot, spec()));
    }

    /// Sets a required slot, and an optional one half of the time.
    pub(super) fn maybe(&mut self, slot: Slot, spec: Spec) {
        if slot.exists() && (slot.is_required() || self.dice.one_in(2)) {
            self.tensor(slot, spec);
        }
    }

    /// One f32 that holds one of `values`.
    pub(super) fn single(&self, values: &[f64]) -> Spec {
        self.dice.dense(F32, self.dice.pick(&[&[][..], &[1], &[1, 1]])).values(&[self.dice.pick(values)])
    }

    pub(super) fn maybe_single(&mut self, slot: Slot, values: &[f64]) {
        self.maybe(slot, self.single(values));
    }

    /// Half of the time, sets a scalar to one of `values`, and returns whether it did.
    pub(super) fn scalar(&mut self, slot: Slot, values: &[f64]) -> bool {
        let (is_set, value) = (slot.exists() && self.dice.one_in(2), self.dice.pick(values));
        self.change(slot, |case| case.when(is_set, |case| case.scalar(slot, value)));
        is_set
    }

    pub(super) fn integer(&mut self, slot: Slot, value: i64) {
        self.change(slot, |case| case.integer(slot, value));
    }

    /// Sets a choice to any of its names.
    pub(super) fn choice(&mut self, slot: Slot) -> Option<&'static str> {
        let SlotKind::Choice(names) = slot.kind() else { panic!("{slot} is not a choice") };
        let chosen = slot.exists().then(|| self.dice.pick(names))?;
        self.change(slot, |case| case.when(chosen != names[0], |case| case.choice(slot, chosen)));
        Some(chosen)
    }

    pub(super) fn flag(&mut self, slot: Slot) -> bool {
        self.choice(slot) == Some("true")
    }
}
