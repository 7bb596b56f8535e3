//! A case while it is drawn. Slots go by name, so that ops which name theirs alike share a function.

use kernary_core::DType::F32;
use kernary_core::backend::{OpDef, SlotKind};

use super::dice::Dice;
use crate::case::Case;
use crate::spec::Spec;

/// Each method does nothing if the op has no slot of that name.
pub(super) struct Draft<'a> {
    pub(super) case: Case,
    dice: &'a Dice,
}

impl<'a> Draft<'a> {
    pub(super) fn new(op: &'static OpDef, dice: &'a Dice) -> Self {
        Self { case: Case::new(op), dice }
    }

    fn change(&mut self, change: impl FnOnce(Case) -> Case) {
        let blank = Case::new(self.case.op);
        self.case = change(std::mem::replace(&mut self.case, blank));
    }

    /// Whether the op has this slot.
    pub(super) fn takes(&self, name: &str) -> bool {
        self.case.op.slot(name).is_some()
    }

    /// Whether one of these slots holds tensors.
    pub(super) fn has(&self, names: &[&str]) -> bool {
        self.case.tensors.iter().any(|(slot, _)| names.contains(&slot.name()))
    }

    pub(super) fn list(&mut self, name: &str, specs: impl IntoIterator<Item = Spec>) {
        if let Some(slot) = self.case.op.slot(name) {
            self.change(|case| case.list(slot, specs));
        }
    }

    pub(super) fn tensor(&mut self, name: &str, spec: Spec) {
        self.list(name, [spec]);
    }

    /// Sets a required slot, and an optional one half of the time.
    pub(super) fn maybe(&mut self, name: &str, spec: Spec) {
        if self.case.op.slot(name).is_some_and(|slot| slot.is_required() || self.dice.one_in(2)) {
            self.tensor(name, spec);
        }
    }

    /// One f32 that holds one of `values`.
    pub(super) fn single(&self, values: &[f64]) -> Spec {
        self.dice.dense(F32, self.dice.pick(&[&[][..], &[1], &[1, 1]])).values(&[self.dice.pick(values)])
    }

    pub(super) fn maybe_single(&mut self, name: &str, values: &[f64]) {
        self.maybe(name, self.single(values));
    }

    /// Half of the time, sets a scalar to one of `values`, and returns whether it did.
    pub(super) fn scalar(&mut self, name: &str, values: &[f64]) -> bool {
        let (slot, value) = (self.case.op.slot(name).filter(|_| self.dice.one_in(2)), self.dice.pick(values));
        slot.inspect(|&slot| self.change(|case| case.scalar(slot, value))).is_some()
    }

    pub(super) fn integer(&mut self, name: &str, value: i64) {
        if let Some(slot) = self.case.op.slot(name) {
            self.change(|case| case.integer(slot, value));
        }
    }

    /// Sets a choice to any of its names.
    pub(super) fn choice(&mut self, name: &str) -> Option<&'static str> {
        let slot = self.case.op.slot(name)?;
        let SlotKind::Choice(names) = slot.kind() else { panic!("{slot} is not a choice") };
        let chosen = self.dice.pick(names);
        if chosen != names[0] {
            self.change(|case| case.choice(slot, chosen));
        }
        Some(chosen)
    }

    pub(super) fn flag(&mut self, name: &str) -> bool {
        self.choice(name) == Some("true")
    }
}
