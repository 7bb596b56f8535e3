//! Ops as data: each is a table of named arguments.

use std::fmt;

use crate::backend::{Frame, Problem, Rule, Value};
use crate::formula::Tracer;
use crate::{Program, Result};

/// How an op uses a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Read only.
    Read,
    /// Overwritten, whatever it held.
    Write,
    /// Read and then written.
    Update,
}

/// The values that a scalar may take. NaN is in none, and each must hold after rounding to f32 too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Domain {
    /// Any finite number.
    Finite,
    /// Finite and at least 0.
    NonNegative,
    /// Finite and above 0.
    Positive,
    /// Above 0, where infinity means no limit.
    Limit,
    /// From 0 to 1.
    Fraction,
    /// From 0 to below 1.
    Decay,
}

impl Domain {
    /// `value` as kernels see it: a limit beyond the range of f32 is no limit.
    fn settle(self, value: f64) -> f64 {
        if self == Self::Limit && value as f32 == f32::INFINITY { f64::INFINITY } else { value }
    }

    /// What `value` should have been, if it is outside the domain.
    fn violated_by(self, value: f64) -> Option<&'static str> {
        let holds = |value: f64| match self {
            Self::Finite => value.is_finite(),
            Self::NonNegative => value.is_finite() && value >= 0.0,
            Self::Positive => (f64::from(f32::MIN_POSITIVE)..f64::INFINITY).contains(&value),
            Self::Limit => value >= f64::from(f32::MIN_POSITIVE),
            Self::Fraction => (0.0..=1.0).contains(&value),
            Self::Decay => (0.0..1.0).contains(&value),
        };
        (!holds(value) || !holds(f64::from(value as f32))).then_some(match self {
            Self::Finite => "finite in f32",
            Self::NonNegative => "at least 0 and finite in f32",
            Self::Positive => "above 0 and finite in f32",
            Self::Limit => "above 0 in f32, or infinity for no limit",
            Self::Fraction => "from 0 to 1",
            Self::Decay => "at least 0 and below 1 in f32",
        })
    }
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SlotKind {
    /// One tensor.
    Tensor(Access),
    /// A list of tensors.
    List(Access),
    /// A number with a default. Kernels see its value at launch, so changing it compiles nothing.
    Scalar(f64, Domain),
    /// An integer with a default. It is part of the [`Problem`].
    Integer(i64),
    /// One of several names, the first by default, held as an integer.
    Choice(&'static [&'static str]),
}

/// One named argument of an [`OpDef`]. A slot's index and default never change between releases.
///
/// It belongs to one op. In a [`Call`](crate::Call) of another it is an error, and a [`Problem`] or [`Frame`] of
/// another panics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    /// A hash of the op's path.
    op: u64,
    pub(crate) index: usize,
    name: &'static str,
    kind: SlotKind,
    required: bool,
}

impl Slot {
    const ABSENT: usize = usize::MAX;

    #[doc(hidden)]
    pub const fn new(op: &str, index: usize, name: &'static str, kind: SlotKind, required: bool) -> Self {
        // FNV-1a, since no library's hash is `const`.
        let (mut hash, mut rest) = (0xcbf2_9ce4_8422_2325_u64, op.as_bytes());
        while let [byte, later @ ..] = rest {
            (hash, rest) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), later);
        }
        Self { op: hash, index, name, kind, required }
    }

    /// What stands for this slot in `op`, a relative that lacks it.
    pub(crate) const fn absent_from(self, op: &OpDef) -> Self {
        Self { op: op.slots[0].op, index: Self::ABSENT, required: false, ..self }
    }

    /// False if a [family](crate::ops::families) gave this slot for an op that lacks it. It is then never set.
    pub fn exists(&self) -> bool {
        self.index != Self::ABSENT
    }

    /// The argument's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What the slot holds.
    pub fn kind(&self) -> SlotKind {
        self.kind
    }

    /// Whether every call must set it.
    pub fn is_required(&self) -> bool {
        self.required
    }

    /// How the op uses the slot's tensors, if it holds any.
    pub fn access(&self) -> Option<Access> {
        match self.kind {
            SlotKind::Tensor(access) | SlotKind::List(access) => Some(access),
            _ => None,
        }
    }

    pub(crate) fn is_written(&self) -> bool {
        matches!(self.access(), Some(Access::Write | Access::Update))
    }

    /// `value` as a launch holds it, which is unset at the default, or what is wrong with it.
    pub(crate) fn scalar_value(&self, value: f64) -> Result<Value, String> {
        let SlotKind::Scalar(default, domain) = self.kind else {
            return Err(format!("{self} does not take a scalar"));
        };
        let value = domain.settle(value);
        match domain.violated_by(value) {
            Some(needed) => Err(format!("{self} is {value:?}, but must be {needed}")),
            None if value == default => Ok(Value::Unset),
            None => Ok(Value::Scalar(value)),
        }
    }

    pub(crate) fn default_integer(&self) -> i64 {
        if let SlotKind::Integer(default) = self.kind { default } else { 0 }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.name)
    }
}

/// An op: its name, its slots and the rules that hold on every backend.
///
/// ```
/// use kernary_core::backend::{Access, Domain, SlotKind};
/// use kernary_core::ops::rms_norm::{EPS, OP, Y};
///
/// assert_eq!(OP.slot("eps"), Some(EPS));
/// assert_eq!(EPS.kind(), SlotKind::Scalar(1e-6, Domain::NonNegative));
/// assert_eq!((Y.access(), Y.is_required()), (Some(Access::Write), true));
/// ```
pub struct OpDef {
    name: &'static str,
    slots: &'static [Slot],
    pub(crate) rules: &'static [Rule],
    pub(crate) check: fn(&Problem) -> Result<()>,
    pub(crate) check_scalars: fn(&Frame<'_>) -> Result<()>,
    pub(crate) formula: Option<Trace>,
    pub(crate) program: Option<Record>,
}

type Trace = for<'f> fn(&'f Tracer<'f>);
type Record = fn(&mut Program<'_>) -> Result<()>;

#[doc(hidden)]
impl OpDef {
    pub const fn new(name: &'static str, slots: &'static [Slot], rules: &'static [Rule]) -> Self {
        assert!(!slots.is_empty() && slots.len() == rules.len(), "an op needs slots, and a rule for each");
        let mut position = 0;
        while position < slots.len() {
            assert!(slots[position].index == position && slots[position].op == slots[0].op);
            position += 1;
        }
        Self {
            name,
            slots,
            rules,
            check: |_| Ok(()),
            check_scalars: |_| Ok(()),
            formula: None,
            program: None,
        }
    }

    pub const fn with_check(self, check: fn(&Problem) -> Result<()>) -> Self {
        Self { check, ..self }
    }

    pub const fn with_scalar_check(self, check_scalars: fn(&Frame<'_>) -> Result<()>) -> Self {
        Self { check_scalars, ..self }
    }

    pub const fn with_formula(self, trace: Trace) -> Self {
        Self { formula: Some(trace), ..self }
    }

    pub const fn with_program(self, record: Record) -> Self {
        Self { program: Some(record), ..self }
    }
}

impl OpDef {
    /// The op's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Every argument.
    pub fn slots(&self) -> &'static [Slot] {
        self.slots
    }

    /// The arguments up to and including `last`, for a kernel that implements them all. A new slot goes at the end of its
    /// op, so that kernel then refuses it.
    ///
    /// # Panics
    /// If it is a slot of another op.
    pub const fn slots_through(&self, last: Slot) -> &'static [Slot] {
        assert!(last.op == self.slots[0].op, "that is a slot of another op");
        self.slots.split_at(last.index + 1).0
    }

    /// The argument with this name, for text from a user or a file. Code takes the op's constants.
    pub const fn slot(&self, name: &str) -> Option<Slot> {
        let mut rest = self.slots;
        while let [slot, later @ ..] = rest {
            if is_same_text(slot.name.as_bytes(), name.as_bytes()) {
                return Some(*slot);
            }
            rest = later;
        }
        None
    }

    /// The dtypes, shape and companions that the op's declaration asks of `slot`.
    ///
    /// # Panics
    /// If it is a slot of another op.
    pub fn rule(&self, slot: Slot) -> &'static Rule {
        self.rules.get(self.position(slot)).unwrap_or(&Rule::ANY)
    }

    /// Past the end for a slot that does not exist.
    #[inline]
    pub(crate) fn position(&self, slot: Slot) -> usize {
        assert!(slot.op == self.slots[0].op, "{self:?}: {slot} is a slot of another op");
        slot.index
    }
}

/// `==`, which is not `const`.
const fn is_same_text(mut a: &[u8], mut b: &[u8]) -> bool {
    while let ([x, a_rest @ ..], [y, b_rest @ ..]) = (a, b)
        && *x == *y
    {
        (a, b) = (a_rest, b_rest);
    }
    a.is_empty() && b.is_empty()
}

impl PartialEq for OpDef {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for OpDef {}

impl std::hash::Hash for OpDef {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl fmt::Debug for OpDef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
