//! Written cases for an op that is only a formula, whose kernels are the same for every op.

use std::cell::Cell;

use kernary_core::DType::{self, Bf16, F32};
use kernary_core::backend::{Access, OpDef, Slot};

use super::shapes::{PAST_2_POW_31, Rows, Sizes, swept_rows};
use crate::Tier::{Full, Huge, Quick};
use crate::case::Case;
use crate::declared::{self, Choices};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Spec, tensor};

struct InTurn<'a> {
    rows: &'a Rows,
    asked: Cell<usize>,
}

impl Choices for InTurn<'_> {
    /// The first turn sets everything.
    fn below(&self, count: usize) -> usize {
        let asked = self.asked.replace(self.asked.get() + 1);
        if self.rows.turn == 0 { 0 } else { (self.rows.turn + asked * asked) % count }
    }

    fn matrix(&self, dtype: DType) -> Spec {
        let mut spec = self.rows.data.clone();
        spec.layout = kernary_core::Layout::strided(dtype, spec.layout.shape(), spec.layout.strides())
            .expect("the data's shape fits in any dtype");
        spec
    }

    fn vector(&self, dtype: DType, shape: &[usize]) -> Spec {
        tensor(dtype, shape).offset(self.rows.turn % 2)
    }
}

/// With every slot set, on turn 0.
pub(super) fn case(op: &'static OpDef, rows: &Rows) -> Case {
    let (data, choices) = (op.slots()[0], InTurn { rows, asked: Cell::new(0) });
    let sized = rows.case(op, data, &[]);
    let case = declared::case(op, rows.dtype(), rows.data.layout.shape(), &choices);
    // With a mean, the terms of a total do not cancel and leave only its tolerance.
    let is_float_input = |slot: &Slot| {
        slot.access() == Some(Access::Read) && op.rule(*slot).declared_dtypes().1 != DType::INDICES
    };
    let inputs = Vec::from_iter(case.tensors.iter().map(|(slot, _)| *slot).filter(is_float_input));
    let case = inputs.into_iter().fold(case, |case, slot| case.map(slot, |spec| spec.normal(0.7, 1.0)));
    Case { tensors: case.tensors, settings: case.settings, ..sized }
}

pub(super) fn cases(op: &'static OpDef) -> Vec<Case> {
    let sizes: Sizes<'_> = &[
        (Quick, (&[2, 19, 128], Padded)),
        (Quick, (&[5, 275], Ragged)),
        (Full, (&[3, 4096], Dense)),
        (Full, (&[1], Dense)),
        (Full, (&[9001, 7], Dense)),
        (Full, (&[1031, 768], Shifted)),
        (Full, (&[3, 20001], Dense)),
        (Full, (&[2, 300_000], Padded)),
    ];
    let empty = [
        Rows::named("pitfall-empty", Quick, tensor(F32, &[0, 8])),
        Rows::named("pitfall-empty", Full, tensor(Bf16, &[2, 0])),
    ];
    swept_rows(sizes).chain(empty).map(|rows| case(op, &rows)).collect()
}

/// A tensor with a value for each row is not tiled, so an op must leave that out.
pub(super) fn huge(op: &'static OpDef) -> Case {
    case(op, &Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)))
}

pub(super) fn with_huge_case(op: &'static OpDef) -> Vec<Case> {
    cases(op).into_iter().chain([huge(op)]).collect()
}

/// With `values` in the data, and ordinary numbers everywhere else.
pub(super) fn special(op: &'static OpDef, name: &'static str, values: impl Fn(Spec) -> Spec) -> Case {
    case(op, &Rows::named(name, Quick, tensor(F32, &[4, 256]))).map(op.slots()[0], values)
}
