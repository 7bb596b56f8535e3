//! What an op's declaration asks of each slot. It checks calls, and gives the layouts of outputs.

use crate::backend::{Problem, Slot, SlotKind};
use crate::ops::rules;
use crate::{DType, Layout, Result};

/// A run of another tensor's dimensions.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Dims {
    /// Every one.
    All(Slot),
    /// All but the last.
    Leading(Slot),
    /// The last.
    Last(Slot),
    /// The one at this position.
    Axis(Slot, usize),
}

/// The shape that a [`Rule`] asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Shape {
    /// Any.
    Any,
    /// Any with a dimension, along which its rows lie.
    Rows,
    /// One element, at any rank.
    Single,
    /// So many elements, in one dimension.
    Vector(usize),
    /// That of the first run and then the second.
    Of(Dims, Option<Dims>),
}

/// The dtypes, shape and companions of one slot. Each method that makes one is an item of `#[slot(..)]` in [`op`](crate::op).
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    dtype_of: Option<Slot>,
    dtypes: &'static [DType],
    shape: Shape,
    why: Option<&'static str>,
    reduction: Option<Slot>,
    rank: Option<usize>,
    is_packed: bool,
    needs: &'static [Slot],
    pub(crate) read_if: Option<Slot>,
    least: i64,
}

impl Rule {
    /// Asks nothing.
    pub const ANY: Self = Self {
        dtype_of: None,
        dtypes: &[],
        shape: Shape::Any,
        why: None,
        reduction: None,
        rank: None,
        is_packed: false,
        needs: &[],
        read_if: None,
        least: i64::MIN,
    };

    /// `[.., n]` of any float dtype.
    pub const fn rows(self) -> Self {
        Self { shape: Shape::Rows, ..self.dtypes(DType::FLOATS) }
    }

    /// The dtype and shape of `other`.
    pub const fn like(self, other: Slot) -> Self {
        self.dtype_of(other).shape(&[Dims::All(other)])
    }

    /// A value for each column of `other`, in its dtype or f32.
    pub const fn per_column(self, other: Slot) -> Self {
        self.dtype_of(other).dtypes(&[DType::F32]).shape(&[Dims::Last(other)])
    }

    /// An f32 for each row of `other`.
    pub const fn per_row(self, other: Slot) -> Self {
        self.dtypes(&[DType::F32]).shape(&[Dims::Leading(other)])
    }

    /// An i32 or i64 for each row of `other`.
    pub const fn labels(self, other: Slot) -> Self {
        self.per_row(other).dtypes(DType::INDICES)
    }

    /// One f32.
    pub const fn single(self) -> Self {
        Self { shape: Shape::Single, ..self.dtypes(&[DType::F32]) }
    }

    /// A few f32s, which a formula sees as an array.
    pub const fn vector(self, len: usize) -> Self {
        Self { shape: Shape::Vector(len), ..self.single() }
    }

    /// Allows the dtype of `other`.
    pub const fn dtype_of(self, other: Slot) -> Self {
        Self { dtype_of: Some(other), ..self }
    }

    /// Allows these dtypes, beside that of `dtype_of` and in place of any others.
    pub const fn dtypes(self, dtypes: &'static [DType]) -> Self {
        Self { dtypes, ..self }
    }

    /// Allows every float dtype.
    pub const fn floats(self) -> Self {
        self.dtypes(DType::FLOATS)
    }

    /// A shape of one or two runs of other tensors' dimensions.
    pub const fn shape(self, runs: &[Dims]) -> Self {
        let shape = match *runs {
            [only] => Shape::Of(only, None),
            [first, second] => Shape::Of(first, Some(second)),
            _ => panic!("a shape has one or two runs"),
        };
        Self { shape, ..self }
    }

    /// Explains the shape in an error.
    pub const fn because(self, why: &'static str) -> Self {
        Self { why: Some(why), ..self }
    }

    /// The shape holds if the choice in `reduction` is `none`. Otherwise the tensor has one element.
    pub const fn unless_reduced(self, reduction: Slot) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// An FP6 matrix in the device's own arrangement.
    pub const fn packed(self) -> Self {
        Self { is_packed: true, ..self.rank(2) }
    }

    /// So many dimensions.
    pub const fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// It is an error to set this slot and none of these, without which it would have no effect.
    pub const fn needs(self, any_of: &'static [Slot]) -> Self {
        Self { needs: any_of, ..self }
    }

    /// An `Update` that is read only if `option` is set, and is otherwise overwritten.
    pub const fn read_if(self, option: Slot) -> Self {
        Self { read_if: Some(option), ..self }
    }

    /// The least value of an integer.
    pub const fn at_least(self, least: i64) -> Self {
        Self { least, ..self }
    }

    /// For frontends: the shape with no reduction, and the choice that may reduce it to one element.
    pub fn declared_shape(&self) -> (Shape, Option<Slot>) {
        (self.shape, self.reduction)
    }

    /// For frontends: the slot whose dtype is allowed, and the other dtypes that are. An output takes the first.
    pub fn declared_dtypes(&self) -> (Option<Slot>, &'static [DType]) {
        (self.dtype_of, self.dtypes)
    }

    /// For frontends: the slots of which one must be set along with this, if any.
    pub fn declared_needs(&self) -> &'static [Slot] {
        self.needs
    }

    pub(crate) fn shape_in(&self, p: &Problem) -> Shape {
        let is_reduced = self.reduction.is_some_and(|slot| match slot.kind() {
            SlotKind::Choice(names) => names[p.integer(slot) as usize] != "none",
            _ => p.has(slot),
        });
        if is_reduced { Shape::Single } else { self.shape }
    }

    fn dtypes_in(&self, p: &Problem) -> Vec<DType> {
        let followed = self.dtype_of.and_then(|other| p.dtype(other));
        followed.into_iter().chain(self.dtypes.iter().copied()).collect()
    }

    /// The dimensions that the rule names, if the tensors that it takes them from have them.
    fn dims_in(&self, p: &Problem) -> Option<Vec<usize>> {
        let run = |dims| {
            let (Dims::All(slot) | Dims::Leading(slot) | Dims::Last(slot) | Dims::Axis(slot, _)) = dims;
            let shape = p.operands(slot).first()?.layout.shape();
            match dims {
                Dims::All(_) => Some(shape),
                Dims::Leading(_) => Some(shape.split_last()?.1),
                Dims::Last(_) => shape.last().map(std::slice::from_ref),
                Dims::Axis(_, axis) => shape.get(axis..=axis),
            }
        };
        match self.shape_in(p) {
            Shape::Any | Shape::Rows => None,
            Shape::Single => Some(Vec::new()),
            Shape::Vector(len) => Some(vec![len]),
            Shape::Of(first, second) => Some([run(first)?, second.map_or(Some(&[][..]), run)?].concat()),
        }
    }

    /// The dense layout of a new tensor for `slot`.
    pub(crate) fn layout_in(&self, p: &Problem, slot: Slot) -> Result<Layout> {
        match (self.dtypes_in(p).first(), self.dims_in(p)) {
            (Some(&dtype), Some(shape)) => Layout::new(dtype, &shape),
            _ => {
                Err(p
                    .invalid(format!("the layout of {slot} does not follow from the arguments that are set")))
            }
        }
    }

    /// For a rule that depends on which slots are set.
    pub(crate) fn check(&self, p: &Problem, slot: Slot) -> Result<()> {
        self.check_alone(p, slot).and_then(|()| self.check_against_others(p, slot))
    }

    /// What can be said of the slot before others are measured against it.
    pub(crate) fn check_alone(&self, p: &Problem, slot: Slot) -> Result<()> {
        let dtypes = self.dtypes_in(p);
        if !dtypes.is_empty() {
            rules::dtype(p, slot, &dtypes)?;
        }
        let layout = p.optional(slot);
        let is_packed = |layout: &Layout| layout.packing().is_some() && DType::FP6.contains(&layout.dtype());
        if let Some(layout) = layout.filter(|layout| self.is_packed && !is_packed(layout)) {
            return Err(
                p.invalid(format!("{slot} is {layout}, but must have the layout from `Fp6Pack::layout`"))
            );
        }
        let message = match (layout.as_ref().map(Layout::shape), self.rank) {
            (Some(found), Some(rank)) if found.len() != rank => {
                format!("{slot} has shape {found:?}, but must have {rank} dimensions")
            }
            (Some([]), _) if matches!(self.shape, Shape::Rows | Shape::Of(Dims::Leading(_), Some(_))) => {
                format!("{slot} is a scalar, but must have at least one dimension")
            }
            _ if p.integer(slot) < self.least => {
                format!("{slot} is {}, but must be at least {}", p.integer(slot), self.least)
            }
            _ => return Ok(()),
        };
        Err(p.invalid(message))
    }

    pub(crate) fn check_against_others(&self, p: &Problem, slot: Slot) -> Result<()> {
        if !self.needs.is_empty() {
            rules::needs(p, slot, self.needs)?;
        }
        let why = match (self.shape_in(p), self.why) {
            (Shape::Any | Shape::Rows, _) => return Ok(()),
            (Shape::Single, _) => return rules::single(p, slot),
            (_, Some(why)) => why.into(),
            (Shape::Of(Dims::All(other), None), _) => format!("like {other}"),
            (Shape::Of(Dims::Last(other), None), _) => format!("like a row of {other}"),
            (Shape::Of(Dims::Leading(other), None), _) => format!("one value for each row of {other}"),
            (Shape::Of(..) | Shape::Vector(_), _) => "as the op declares".into(),
        };
        self.dims_in(p).map_or(Ok(()), |needed| rules::shape(p, slot, &needed, why))
    }
}
