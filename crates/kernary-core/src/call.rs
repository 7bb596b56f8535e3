//! One use of an op, with its arguments.

use std::fmt;

use crate::backend::{Access, Frame, Mem, OpDef, Operand, Problem, Slot, SlotKind, Value};
use crate::problem::Spec;
use crate::{Device, Error, Layout, Result, Tensor, Variable, View, ViewMut, aliasing};

/// A tensor that an op reads: a `&Tensor`, a [`View`], a bare [`Layout`] in a query, or a [`Variable`] in a program.
///
/// The example of [`Call`] passes tensors, and that of [`Target`](crate::Target) layouts.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(Argument<'a>);

/// A tensor that an op writes: a `&mut Tensor`, a [`ViewMut`], a bare [`Layout`] in a query, or a [`Variable`] in a
/// program.
///
/// The example of [`Call`] passes tensors, and that of [`Target`](crate::Target) layouts.
#[derive(Debug)]
pub struct Output<'a>(Argument<'a>);

#[derive(Clone, Copy, Debug)]
enum Argument<'a> {
    Memory(View<'a>),
    Described(Operand),
    Variable(Variable),
    Temporary(&'static str),
}

/// What a step of a program has in a slot.
enum Symbol {
    Variable {
        program: u64,
        name: &'static str,
    },
    /// It has no layout yet, so the slot is still unset.
    Temporary(&'static str),
}

impl Output<'_> {
    /// A new tensor with the [layout](Call::output_layout) that the op declares, which [`Device::eval`] returns.
    pub const NEW: Self = Self(Argument::Temporary("Output::NEW"));

    /// In a step of a [`Program`](crate::Program): a new temporary with the [layout](Call::output_layout) that the
    /// step's op declares. [`Step::temporaries`](crate::Step::temporaries) gives its variable.
    pub fn temporary(name: &'static str) -> Self {
        Self(Argument::Temporary(name))
    }
}

impl From<Variable> for Input<'_> {
    fn from(variable: Variable) -> Self {
        Self(Argument::Variable(variable))
    }
}

impl From<Variable> for Output<'_> {
    fn from(variable: Variable) -> Self {
        Self(Argument::Variable(variable))
    }
}

impl<'a> From<View<'a>> for Input<'a> {
    fn from(view: View<'a>) -> Self {
        Self(Argument::Memory(view))
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

impl From<Layout> for Input<'_> {
    fn from(layout: Layout) -> Self {
        Self(Argument::Described(layout.into()))
    }
}

impl<'a> From<ViewMut<'a>> for Output<'a> {
    fn from(view: ViewMut<'a>) -> Self {
        Self(Argument::Memory(view.0))
    }
}

impl<'a> From<&'a mut Tensor> for Output<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut().into()
    }
}

impl From<Layout> for Output<'_> {
    fn from(layout: Layout) -> Self {
        Self(Argument::Described(layout.into()))
    }
}

/// For queries about a tensor that is less aligned than a fresh one.
impl From<Operand> for Input<'_> {
    fn from(operand: Operand) -> Self {
        Self(Argument::described(operand))
    }
}

/// For queries about a tensor that is less aligned than a fresh one.
impl From<Operand> for Output<'_> {
    fn from(operand: Operand) -> Self {
        Self(Argument::described(operand))
    }
}

impl Argument<'_> {
    /// Kernels are only ever shown an alignment that a real tensor could have.
    fn described(Operand { layout, alignment }: Operand) -> Self {
        let alignment = Mem::new(alignment as u64).alignment().max(layout.dtype().size());
        Self::Described(Operand { layout, alignment })
    }
}

/// An op with its arguments, ready for [`Device::run`] or a query.
///
/// The builders in [`ops`](crate::ops) make one. Code that handles every op alike can fill the slots
/// itself; a mistake is kept and returned when the call is used.
///
/// ```
/// use kernary::Call;
/// use kernary::ops::rms_norm::{EPS, OP, X, Y};
///
/// let dev = kernary::best()?;
/// let x = dev.upload(&[2.0f32, -2.0], &[1, 2])?;
/// let mut y = dev.zeros(x.layout())?;
/// dev.run(Call::new(&OP).input(X, &x).output(Y, &mut y).scalar(EPS, 1e-5))?;
///
/// let mistaken = Call::new(&OP).input(X, &x).output(Y, &mut y).scalar(EPS, -1.0);
/// assert!(dev.run(mistaken).unwrap_err().to_string().starts_with("rms_norm: `eps` is -1.0"));
/// # Ok::<(), kernary::Error>(())
/// ```
#[must_use = "a call does nothing until a device runs it"]
pub struct Call<'a> {
    problem: Problem,
    values: Vec<Value>,
    mistake: Option<Error>,
    /// The first device seen and the first that differs from it, each with its slot.
    devices: [Option<(&'a Device, Slot)>; 2],
    described: Option<Slot>,
    symbols: Vec<(Slot, Symbol)>,
    foreign: bool,
}

impl<'a> Call<'a> {
    /// A call with no slot set.
    pub fn new(op: &'static OpDef) -> Self {
        let values = vec![Value::Unset; op.slots().len()];
        Self {
            problem: Problem::new(op),
            values,
            mistake: None,
            devices: [None; 2],
            described: None,
            symbols: Vec::new(),
            foreign: false,
        }
    }

    /// Sets a tensor that the op reads.
    pub fn input(self, slot: Slot, tensor: impl Into<Input<'a>>) -> Self {
        self.tensor(slot, tensor.into().0, false)
    }

    /// Sets a tensor that the op writes or updates.
    pub fn output(self, slot: Slot, tensor: impl Into<Output<'a>>) -> Self {
        self.tensor(slot, tensor.into().0, true)
    }

    /// Sets a list that the op reads.
    pub fn inputs(self, slot: Slot, tensors: impl IntoIterator<Item: Into<Input<'a>>>) -> Self {
        self.list(slot, tensors.into_iter().map(|tensor| tensor.into().0), false)
    }

    /// Sets a list that the op writes or updates.
    pub fn outputs(self, slot: Slot, tensors: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        self.list(slot, tensors.into_iter().map(|tensor| tensor.into().0), true)
    }

    /// Sets a scalar.
    pub fn scalar(self, slot: Slot, value: f64) -> Self {
        match slot.scalar_value(value) {
            Ok(Value::Unset) => self.set(slot, Spec::Unset, Value::Unset),
            Ok(value) => self.set(slot, Spec::Scalar, value),
            Err(message) => self.fail(message),
        }
    }

    /// Sets a scalar to other than its default, for a program to give it its value.
    pub(crate) fn scalar_at_launch(self, slot: Slot) -> Self {
        self.set(slot, Spec::Scalar, Value::Unset)
    }

    /// Sets an integer, or a choice by its position.
    pub fn integer(self, slot: Slot, value: i64) -> Self {
        match slot.kind() {
            SlotKind::Choice(names) if !(0..names.len() as i64).contains(&value) => {
                self.fail(format!("{slot} is {value}, but must be a position in {names:?}"))
            }
            SlotKind::Choice(_) | SlotKind::Integer(_) => {
                let spec = if value == slot.default_integer() { Spec::Unset } else { Spec::Integer(value) };
                self.set(slot, spec, Value::Unset)
            }
            _ => self.fail(format!("{slot} does not take an integer")),
        }
    }

    /// Sets an integer that counts something. No count beyond an `i64` differs from the largest.
    pub(crate) fn count(self, slot: Slot, value: usize) -> Self {
        self.integer(slot, value.try_into().unwrap_or(i64::MAX))
    }

    /// Sets a choice by its name. Those of a flag are `false` and `true`.
    pub fn choice(self, slot: Slot, name: &str) -> Self {
        let SlotKind::Choice(names) = slot.kind() else {
            return self.fail(format!("{slot} does not take a name"));
        };
        match names.iter().position(|known| *known == name) {
            Some(position) => self.integer(slot, position as i64),
            None => self.fail(format!("{slot} is {name:?}, but must be one of {names:?}")),
        }
    }

    /// Considers only the kernel with this name, instead of the best that accepts.
    pub fn using(mut self, kernel: &str) -> Self {
        self.problem.forced_kernel = Some(kernel.into());
        self
    }

    pub(crate) fn asking_for_layout(mut self) -> Self {
        self.problem.asks_for_layout = true;
        self
    }

    /// What a kernel's choose step would see.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The layout of a new tensor for the output `slot`, from the inputs and options that are set so far.
    ///
    /// ```
    /// use kernary::ops::cross_entropy::{LABELS, LOGITS, LOSS, OP, REDUCTION};
    /// use kernary::{Call, DType, Layout};
    ///
    /// let (logits, labels) = (Layout::new(DType::Bf16, &[8, 100])?, Layout::new(DType::I64, &[8])?);
    /// let call = Call::new(&OP).input(LOGITS, logits).input(LABELS, labels).choice(REDUCTION, "none");
    /// assert_eq!(call.output_layout(LOSS)?, Layout::new(DType::F32, &[8])?);
    /// # Ok::<(), kernary::Error>(())
    /// ```
    pub fn output_layout(&self, slot: Slot) -> Result<Layout> {
        let p = &self.problem;
        self.require_no_mistake()?;
        if !p.op.slots().contains(&slot) {
            return Err(p.invalid(format!("{slot} is a slot of another op")));
        }
        // An input that is wrong in itself is the better explanation.
        p.op.rule(slot).layout_in(p, slot).or_else(|error| p.check_slots_alone().and(Err(error)))
    }

    /// For a query: gives the layouts that the op declares to `wanted`, and to each required output that is unset.
    #[doc(hidden)]
    pub fn with_outputs(self, wanted: &[Slot]) -> Result<Self> {
        let slots = self.problem.op.slots().iter().filter(|slot| slot.is_required() || wanted.contains(slot));
        let unset = Vec::from_iter(slots.copied().filter(|&slot| !self.problem.has(slot)));
        if let Some(input) = unset.iter().find(|slot| !slot.is_written()) {
            return self.require_no_mistake().and(Err(self.problem.invalid(format!("{input} is missing"))));
        }
        unset.into_iter().try_fold(self, |call, slot| {
            let layout = call.output_layout(slot)?;
            Ok(call.output(slot, layout))
        })
    }

    /// Sets two slots to the halves of each row of `tensor`, which the caller knows as `name`.
    pub(crate) fn input_halves(self, slots: [Slot; 2], name: &str, tensor: Input<'a>) -> Self {
        self.halves(slots, name, tensor.0, false)
    }

    pub(crate) fn output_halves(self, slots: [Slot; 2], name: &str, tensor: Output<'a>) -> Self {
        self.halves(slots, name, tensor.0, true)
    }

    fn halves(self, [first, second]: [Slot; 2], name: &str, whole: Argument<'a>, written: bool) -> Self {
        let layout = match whole {
            Argument::Memory(view) => view.layout,
            Argument::Described(operand) | Argument::Variable(Variable { operand, .. }) => operand.layout,
            Argument::Temporary(temporary) => return self.fail(undeclared(format!("`{name}`"), temporary)),
        };
        if written && layout.may_overlap_itself() {
            return self.fail(format!("`{name}` is {layout}, but an output must not overlap itself"));
        }
        let half = |index: usize| {
            let (&width, leading) =
                layout.shape().split_last().filter(|(width, _)| width.is_multiple_of(2))?;
            let (offset, layout) = layout.narrow(leading.len(), index * width / 2, width / 2).ok()?;
            Some(match whole {
                Argument::Memory(view) => {
                    Argument::Memory(View { mem: view.mem.advance(offset), layout, ..view })
                }
                Argument::Described(operand) => Argument::Described(operand.part(offset, layout)),
                Argument::Variable(variable) => Argument::Variable(variable.part(offset, layout)),
                Argument::Temporary(_) => whole,
            })
        };
        match (half(0), half(1)) {
            (Some(a), Some(b)) => self.tensor(first, a, written).tensor(second, b, written),
            _ => self.fail(format!("`{name}` is {layout}, but must have rows of even length")),
        }
    }

    fn tensor(mut self, slot: Slot, argument: Argument<'a>, written: bool) -> Self {
        if !matches!(slot.kind(), SlotKind::Tensor(access) if (access != Access::Read) == written) {
            return self.fail(format!("{slot} is a {:?} slot", slot.kind()));
        }
        self.symbols.retain(|(earlier, _)| *earlier != slot);
        match self.admit(slot, argument) {
            Ok((operand, mem)) => self.set(slot, Spec::Tensor(operand), Value::Tensor(mem)),
            Err(temporary) => {
                self.symbols.push((slot, Symbol::Temporary(temporary)));
                self.set(slot, Spec::Unset, Value::Unset)
            }
        }
    }

    fn list(mut self, slot: Slot, arguments: impl Iterator<Item = Argument<'a>>, written: bool) -> Self {
        if !matches!(slot.kind(), SlotKind::List(access) if (access != Access::Read) == written) {
            return self.fail(format!("{slot} is a {:?} slot", slot.kind()));
        }
        self.symbols.retain(|(earlier, _)| *earlier != slot);
        let count = arguments.size_hint().0;
        let (mut operands, mut mems) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for argument in arguments {
            match self.admit(slot, argument) {
                Ok((operand, mem)) => {
                    operands.push(operand);
                    mems.push(mem);
                }
                Err(temporary) => return self.fail(undeclared(slot, temporary)),
            }
        }
        self.set(slot, Spec::List(operands), Value::List(mems))
    }

    /// The error is the name of a temporary that has no layout yet.
    fn admit(&mut self, slot: Slot, argument: Argument<'a>) -> Result<(Operand, Mem), &'static str> {
        match argument {
            Argument::Described(operand) => {
                self.described.get_or_insert(slot);
                Ok((operand, Mem::NULL))
            }
            Argument::Memory(view) => {
                self.foreign |= view.foreign;
                if self.devices[0].get_or_insert((view.device, slot)).0 != view.device {
                    self.devices[1].get_or_insert((view.device, slot));
                }
                Ok((Operand { layout: view.layout, alignment: view.mem.alignment() }, view.mem))
            }
            Argument::Variable(Variable { program, name, mem, operand, .. }) => {
                self.symbols.push((slot, Symbol::Variable { program, name }));
                Ok((operand, mem))
            }
            Argument::Temporary(name) => Err(name),
        }
    }

    fn set(mut self, slot: Slot, spec: Spec, value: Value) -> Self {
        if self.problem.op.slots().get(slot.index) != Some(&slot) {
            return self.fail(format!("{slot} is a slot of another op"));
        }
        self.problem.specs[slot.index] = spec;
        self.values[slot.index] = value;
        self
    }

    pub(crate) fn fail(mut self, message: String) -> Self {
        self.mistake.get_or_insert(self.problem.invalid(message));
        self
    }

    /// Applies the builder's methods in place.
    pub(crate) fn update(&mut self, change: impl FnOnce(Self) -> Self) {
        *self = change(std::mem::replace(self, Self::new(self.problem.op)));
    }

    pub(crate) fn require_no_mistake(&self) -> Result<()> {
        self.mistake.clone().map_or(Ok(()), Err)
    }

    /// The slot and name of the first temporary that still has no layout.
    pub(crate) fn next_temporary(&self) -> Option<(Slot, &'static str)> {
        self.symbols.iter().find_map(|(slot, symbol)| match symbol {
            Symbol::Temporary(name) => Some((*slot, *name)),
            Symbol::Variable { .. } => None,
        })
    }

    /// The slots whose outputs have no layout yet, in the order that they were given.
    pub(crate) fn new_outputs(&self) -> impl Iterator<Item = Slot> {
        self.symbols
            .iter()
            .filter(|(_, symbol)| matches!(symbol, Symbol::Temporary(_)))
            .map(|&(slot, _)| slot)
    }

    /// Splits a step of the program with this `id`, whose every tensor is then a variable of that program.
    pub(crate) fn into_step(self, id: u64) -> Result<(Problem, Vec<Value>)> {
        self.require_no_mistake()?;
        let is_stranger =
            |symbol: &Symbol| !matches!(*symbol, Symbol::Variable { program, .. } if program == id);
        let stranger = self.symbols.iter().find(|(_, symbol)| is_stranger(symbol));
        let message = match (stranger, self.described.or(self.devices[0].map(|(_, slot)| slot))) {
            (Some((slot, symbol)), _) => format!("{slot} is {symbol}, a variable of another program"),
            (None, Some(slot)) => format!("{slot} is a tensor or a bare layout, but a step needs a variable"),
            (None, None) => return Ok((self.problem, self.values)),
        };
        Err(self.problem.invalid(message))
    }

    /// The scalars, and the places of the tensors.
    pub(crate) fn values(&self) -> &[Value] {
        &self.values
    }

    /// The problem, once everything that is not part of it has been checked.
    pub(crate) fn checked_problem(&self) -> Result<&Problem> {
        self.require_no_mistake()?;
        if let Some((slot, symbol)) = self.symbols.first() {
            return Err(self.problem.invalid(format!(
                "{slot} is {symbol}, which only `Device::eval` or a program's step can take"
            )));
        }
        (self.problem.op.check_scalars)(&Frame::of_scalars(self.problem.op, &self.values))?;
        if self.foreign && self.described.is_none() {
            aliasing::check(&self.problem, &self.values)?;
        }
        Ok(&self.problem)
    }

    pub(crate) fn require_on(&self, device: &Device) -> Result<()> {
        let Some((owner, slot)) = self.devices.iter().flatten().find(|(owner, _)| *owner != device) else {
            return Ok(());
        };
        let other = if owner.name() == device.name() { "another instance of " } else { "" };
        let (owner, device) = (owner.name(), device.name());
        Err(self.problem.invalid(format!("{slot} is on {other}{owner}, but the call runs on {device}")))
    }

    /// Splits a call that is about to run on `device`.
    pub(crate) fn bind(self, device: &Device) -> Result<(Problem, Vec<Value>)> {
        self.require_on(device)?;
        self.checked_problem()?;
        match self.described {
            Some(slot) => {
                Err(self.problem.invalid(format!("{slot} is a bare layout, but a run needs a tensor")))
            }
            None => Ok((self.problem, self.values)),
        }
    }
}

fn undeclared(slot: impl fmt::Display, temporary: &str) -> String {
    format!("{slot} is `{temporary}`, but the op declares no layout for it; use `Program::temporary`")
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Variable { name, .. } | Self::Temporary(name)) = self;
        write!(f, "`{name}`")
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.problem, f)
    }
}
