//! Cases of an op over rows, from nothing but its declaration.

use kernary_core::DType;
use kernary_core::backend::{Access, Dims, Domain, OpDef, Shape, Slot, SlotKind};

use crate::case::{Case, Setting};
use crate::spec::Spec;

/// What varies between the cases of an op.
pub(crate) trait Choices {
    /// A number below `count`. For whatever may be left out, 0 keeps it.
    fn below(&self, count: usize) -> usize;
    /// A tensor like the data.
    fn matrix(&self, dtype: DType) -> Spec;
    /// Any other tensor.
    fn vector(&self, dtype: DType, shape: &[usize]) -> Spec;
}

/// A valid call on data of this dtype and shape.
pub(crate) fn case(op: &'static OpDef, dtype: DType, shape: &[usize], choices: &impl Choices) -> Case {
    let wanted =
        Vec::from_iter(op.slots().iter().copied().filter(|slot| slot.is_required() || choices.below(4) < 3));
    let has_company = |slot: &&Slot| {
        let needs = op.rule(**slot).declared_needs();
        needs.is_empty() || needs.iter().any(|needed| wanted.contains(needed))
    };
    let (tensors, options): (Vec<_>, Vec<_>) =
        wanted.iter().filter(has_company).copied().partition(|slot| slot.access().is_some());
    let case = options.into_iter().fold(Case::new(op), |case, slot| case.set(slot, setting(slot, choices)));

    let (leading, last) = shape.split_at(shape.len() - 1);
    tensors.into_iter().fold(case, |case, slot| {
        let ((followed, dtypes), (declared, reduction)) =
            (op.rule(slot).declared_dtypes(), op.rule(slot).declared_shape());
        let dtypes = Vec::from_iter(followed.map(|_| dtype).into_iter().chain(dtypes.iter().copied()));
        let own = if declared == Shape::Rows && dtypes.contains(&dtype) {
            dtype
        } else {
            dtypes[choices.below(dtypes.len())]
        };
        let is_none = |(set, to): &(Slot, Setting)| {
            Some(*set) == reduction && matches!(to, Setting::Choice(name) if name == "none")
        };
        let spec = match declared {
            _ if reduction.is_some() && !case.settings.iter().any(is_none) => choices.vector(own, &[]),
            Shape::Rows | Shape::Of(Dims::All(_), None) => choices.matrix(own),
            Shape::Of(Dims::Leading(_), None) => choices.vector(own, leading),
            Shape::Of(Dims::Last(_), None) => choices.vector(own, last),
            Shape::Vector(len) => choices.vector(own, &[len]),
            _ => choices.vector(own, &[]),
        };
        // The last class, each label that is ever ignored, and one out of range.
        let labels = [last[0] as f64 - 1.0, -100.0, 0.0, OTHER_INTEGER as f64, 1e9];
        let spec = if slot.access() == Some(Access::Update) { spec.normal(0.0, 1.0) } else { spec };
        case.tensor(slot, if DType::INDICES.contains(&own) { spec.values(&labels) } else { spec })
    })
}

const OTHER_INTEGER: i64 = 2;

fn setting(slot: Slot, choices: &impl Choices) -> Setting {
    match slot.kind() {
        SlotKind::Scalar(_, Domain::Finite) => Setting::Scalar([-3.0, 1024.0][choices.below(2)]),
        SlotKind::Scalar(..) => Setting::Scalar([0.3, 1e-3][choices.below(2)]),
        SlotKind::Choice(names) => {
            Setting::Choice(names[names.len() - 1 - choices.below(names.len() - 1)].into())
        }
        _ => Setting::Integer(OTHER_INTEGER),
    }
}
