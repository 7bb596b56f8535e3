//! The half of a call that decides which kernel runs.

use std::fmt;

use crate::backend::{Access, MAX_ALIGNMENT, Mem, OpDef, Slot, SlotKind, Value};
use crate::{DType, Error, Layout, Refusal, Result, Rows};

/// A tensor as a kernel sees it before launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operand {
    /// The dtype, shape and strides.
    pub layout: Layout,
    /// The largest power of two, up to [`MAX_ALIGNMENT`], that divides the first element's address.
    pub alignment: usize,
}

impl Operand {
    /// What lies `offset` bytes into this operand.
    pub(crate) fn part(self, offset: usize, layout: Layout) -> Self {
        Self { layout, alignment: 1 << (self.alignment | offset).trailing_zeros() }
    }
}

impl From<Layout> for Operand {
    /// As a fresh tensor would be.
    fn from(layout: Layout) -> Self {
        Self { layout, alignment: MAX_ALIGNMENT }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Spec {
    Unset,
    Tensor(Operand),
    List(Vec<Operand>),
    Scalar,
    Integer(i64),
}

/// An op with its layouts, alignments and integer options, and which scalars differ from their defaults.
///
/// It is all that a kernel's choose step sees, and the key under which the built kernel is cached. A
/// problem that reaches a backend has passed its op's checks.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(crate) op: &'static OpDef,
    pub(crate) specs: Vec<Spec>,
    pub(crate) forced_kernel: Option<Box<str>>,
    /// The call asks what layout its output would have, so it has none yet and never runs.
    pub(crate) asks_for_layout: bool,
}

impl Problem {
    pub(crate) fn new(op: &'static OpDef) -> Self {
        Self { op, specs: vec![Spec::Unset; op.slots().len()], forced_kernel: None, asks_for_layout: false }
    }

    /// The op.
    pub fn op(&self) -> &'static OpDef {
        self.op
    }

    /// Whether the call sets `slot`. An option at its default counts as unset.
    pub fn has(&self, slot: Slot) -> bool {
        *self.spec(slot) != Spec::Unset
    }

    #[inline]
    fn spec(&self, slot: Slot) -> &Spec {
        self.specs.get(self.op.position(slot)).unwrap_or(&Spec::Unset)
    }

    /// The tensors in `slot`: none if it is unset, one, or a list.
    pub fn operands(&self, slot: Slot) -> &[Operand] {
        match self.spec(slot) {
            Spec::Tensor(operand) => std::slice::from_ref(operand),
            Spec::List(operands) => operands,
            _ => &[],
        }
    }

    /// The layout in a slot that may be unset.
    pub fn optional(&self, slot: Slot) -> Option<Layout> {
        self.operands(slot).first().map(|operand| operand.layout)
    }

    /// The layout in `slot`.
    ///
    /// # Panics
    /// If the slot is unset, which a required input never is.
    pub fn layout(&self, slot: Slot) -> Layout {
        self.optional(slot).unwrap_or_else(|| panic!("{:?}: {slot} holds no tensor", self.op))
    }

    /// The dtype in a slot that may be unset.
    pub fn dtype(&self, slot: Slot) -> Option<DType> {
        self.optional(slot).map(|layout| layout.dtype())
    }

    /// The value of an integer slot, or the position of a choice.
    pub fn integer(&self, slot: Slot) -> i64 {
        if let Spec::Integer(value) = *self.spec(slot) { value } else { slot.default_integer() }
    }

    /// The tensor in `slot` as rows, or the refusal that a row kernel gives.
    pub fn rows(&self, slot: Slot) -> Result<Rows, Refusal> {
        let layout = self.layout(slot);
        layout.rows().ok_or_else(|| {
            Refusal::new(format!(
                "needs {slot} to be dense rows one stride apart, got {layout}; copy it first"
            ))
        })
    }

    /// Refuses a tensor in `slot` whose last dimension is not dense.
    pub fn require_dense_last_dimension(&self, slot: Slot) -> Result<(), Refusal> {
        let is_spread =
            |it: &Layout| it.shape().last() > Some(&1) && it.strides().last() != Some(&1) && !it.is_empty();
        self.optional(slot).filter(is_spread).map_or(Ok(()), |layout| {
            Err(Refusal::new(format!(
                "needs the last dimension of {slot} to be dense, got {layout}; copy it first"
            )))
        })
    }

    /// Refuses unless every tensor in `slots` is contiguous.
    pub fn require_contiguous(&self, slots: &[Slot]) -> Result<(), Refusal> {
        for &slot in slots {
            if let Some(Operand { layout, .. }) =
                self.operands(slot).iter().find(|o| !o.layout.is_contiguous())
            {
                return Err(Refusal::new(format!(
                    "needs {slot} to be contiguous, got {layout}; copy it first"
                )));
            }
        }
        Ok(())
    }

    /// Each tensor with its slot, and with its place among a launch's `values`.
    pub(crate) fn tensors(&self, values: &[Value]) -> impl Iterator<Item = (&'static Slot, &Layout, Mem)> {
        self.op.slots().iter().zip(values).flat_map(|(slot, value)| {
            let tensors = self.operands(*slot).iter().zip(value.mems());
            tensors.map(move |(operand, &mem)| (slot, &operand.layout, mem))
        })
    }

    /// Whether what `slot` holds before the call matters.
    pub(crate) fn reads(&self, slot: Slot) -> bool {
        slot.access() != Some(Access::Write)
            && self.op.rule(slot).read_if.is_none_or(|option| self.has(option))
    }

    pub(crate) fn invalid(&self, message: impl Into<String>) -> Error {
        Error::invalid(self.op.name(), message)
    }

    /// The rules that hold on every backend.
    pub(crate) fn validate(&self) -> Result<()> {
        for &slot in self.op.slots() {
            if slot.is_required() && !self.has(slot) && !(self.asks_for_layout && slot.is_written()) {
                return Err(self.invalid(format!("{slot} is missing")));
            }
            let overlaps = |operand: &&Operand| slot.is_written() && operand.layout.may_overlap_itself();
            if let Some(Operand { layout, .. }) = self.operands(slot).iter().find(overlaps) {
                return Err(
                    self.invalid(format!("{slot} is {layout}, but an output must not overlap itself"))
                );
            }
        }
        self.check_slots_alone()?;
        self.set_slots().try_for_each(|slot| self.op.rule(slot).check_against_others(self, slot))?;
        (self.op.check)(self)
    }

    pub(crate) fn check_slots_alone(&self) -> Result<()> {
        self.set_slots().try_for_each(|slot| self.op.rule(slot).check_alone(self, slot))
    }

    fn set_slots(&self) -> impl Iterator<Item = Slot> {
        self.op.slots().iter().copied().filter(|&slot| self.has(slot))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op.name())?;
        for (slot, spec) in self.op.slots().iter().zip(&self.specs) {
            let name = slot.name();
            match (spec, slot.kind()) {
                (Spec::Unset, _) => {}
                (Spec::Tensor(operand), _) => write!(f, " {name}={}", operand.layout)?,
                (Spec::List(operands), _) => write!(f, " {name}=({} tensors)", operands.len())?,
                (Spec::Scalar, _) => write!(f, " {name}")?,
                (Spec::Integer(value), SlotKind::Choice(names)) => {
                    write!(f, " {name}={}", names[*value as usize])?
                }
                (Spec::Integer(value), _) => write!(f, " {name}={value}")?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
