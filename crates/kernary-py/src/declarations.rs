//! An op's declaration as plain data, from which Python makes schemas and outputs, for symbolic shapes too.

use kernary::backend::{Access, Dims, Domain, Shape, Slot, SlotKind};
use pyo3::prelude::*;

use crate::arguments::op_named;

/// A slot, and the start and end of a slice of its shape.
type Run = (&'static str, Option<isize>, Option<isize>);

#[pyclass(frozen, get_all, name = "Slot", module = "kernary._native")]
pub(crate) struct DeclaredSlot {
    name: &'static str,
    /// In torch's schemas.
    schema_type: &'static str,
    is_written: bool,
    /// `None` if it does not follow from other slots.
    shape: Option<Vec<Run>>,
    /// The choice that leaves one element, unless it is `none`.
    reduction: Option<&'static str>,
    /// The slot whose dtype it takes.
    dtype_of: Option<&'static str>,
}

fn run(dims: Dims) -> Option<Run> {
    Some(match dims {
        Dims::All(slot) => (slot.name(), None, None),
        Dims::Leading(slot) => (slot.name(), None, Some(-1)),
        Dims::Last(slot) => (slot.name(), Some(-1), None),
        Dims::Axis(slot, axis) => (slot.name(), Some(axis as isize), Some(axis as isize + 1)),
        _ => return None,
    })
}

fn schema_type(slot: Slot) -> &'static str {
    match slot.kind() {
        SlotKind::Tensor(_) if slot.is_required() => "Tensor",
        SlotKind::Tensor(_) => "Tensor?",
        SlotKind::List(_) => "Tensor[]",
        SlotKind::Scalar(_, Domain::Limit) => "float?",
        SlotKind::Scalar(..) => "float",
        SlotKind::Choice(["false", "true"]) => "bool",
        SlotKind::Choice(_) => "str",
        _ => "SymInt",
    }
}

#[pyfunction]
pub(crate) fn slots_of(op: &str) -> PyResult<Vec<DeclaredSlot>> {
    let op = op_named(op)?;
    let declared = |&slot: &Slot| {
        let (shape, reduction) = op.rule(slot).declared_shape();
        DeclaredSlot {
            name: slot.name(),
            schema_type: schema_type(slot),
            is_written: slot.access().is_some_and(|access| access != Access::Read),
            shape: match shape {
                Shape::Single => Some(Vec::new()),
                Shape::Of(first, second) => [first].into_iter().chain(second).map(run).collect(),
                _ => None,
            },
            reduction: reduction.map(|slot| slot.name()),
            dtype_of: op.rule(slot).declared_dtypes().0.map(|slot| slot.name()),
        }
    };
    Ok(op.slots().iter().map(declared).collect())
}
