//! Recording the steps of a program.

use std::fmt;
use std::mem::discriminant;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Variable, placement};
use crate::backend::{Mem, OpDef, Operand, Problem, Slot, SlotKind};
use crate::{Call, DType, Error, Layout, Refusal, Result};

/// The calls that an op is made of, which are queried, planned and launched as one.
///
/// An op that is declared with `program` has a function that records them. It runs on the host, once for each set of
/// layouts and options, and must depend on nothing else.
///
/// ```
/// mod normed_product {
///     use kernary::ops::{Gemm, RmsNorm, rms_norm};
///     use kernary::{Output, Program, Result};
///
///     #[kernary::op("normed_product", program)]
///     pub struct NormedProduct {
///         x: Input,
///         weight: Input,
///         y: Output,
///         #[slot(default(1e-6, NonNegative))]
///         eps: f64,
///     }
///
///     fn program(p: &mut Program<'_>) -> Result<()> {
///         let [x, weight, y] = p.tensors([X, WEIGHT, Y])?;
///         let [h] = p.step(RmsNorm::new(x, Output::temporary("h"))).pass(rms_norm::EPS, EPS).temporaries()?;
///         p.step(Gemm::new(h, weight.transpose(0, 1)?, y));
///         Ok(())
///     }
/// }
///
/// let dev = kernary::best()?;
/// let (x, weight) = (dev.upload(&[2.0f32, -2.0], &[1, 2])?, dev.upload(&[5.0f32, 1.0], &[1, 2])?);
/// let mut y = dev.upload(&[0.0f32], &[1, 1])?;
/// dev.run(normed_product::NormedProduct::new(&x, &weight, &mut y).eps(12.0))?;
/// assert!((dev.download::<f32>(&y)?[0] - 2.0).abs() < 1e-5);
/// # Ok::<(), kernary::Error>(())
/// ```
///
/// A step may not write an input, read what nothing has written, or write memory that it also has in another slot.
/// Each output must be written in full. A mistake is an error of the call, which names the step, counted from 0.
///
/// These checks are exact for views, and nothing is launched if one fails. It is also a mistake to use a variable of
/// another program, to break the rules of a step's op, or to pass no step a scalar that the call has set. An `Update`
/// slot counts as read. Where an option decides that, as `beta` does for the `c` of a product, declare the slot with
/// `read_if(beta)`.
///
/// Steps are cached on their own, so programs and shapes that share a step build it once. The `linear_` losses are
/// programs too. If the workspaces of their products turn out to overrun `scratch_budget`, they run in more chunks than
/// a query lists.
pub struct Program<'p> {
    pub(super) problem: &'p Problem,
    /// Tells its variables from those of other programs.
    pub(super) id: u64,
    pub(super) tensors: Vec<Whole>,
    pub(super) steps: Vec<Recorded<'p>>,
    pub(super) scratch_limit: Option<usize>,
    step_scratch: usize,
}

/// An argument or a temporary.
pub(super) struct Whole {
    name: &'static str,
    pub operand: Operand,
    /// The slot and the position in it, or `None` for a temporary.
    pub argument: Option<(Slot, usize)>,
}

pub(super) struct Recorded<'p> {
    pub call: Call<'p>,
    /// The index of each scalar that gets its value at launch, and the program's slot that has it.
    pub scalars: Vec<(usize, Slot)>,
}

/// The step that a [`Program`] has just been given.
#[derive(Debug)]
pub struct Step<'s, 'p>(&'s mut Program<'p>);

impl<'p> Program<'p> {
    /// Runs the function of the problem's op. See [`limit_scratch`](Self::limit_scratch) for `step_scratch`.
    pub(super) fn record(problem: &'p Problem, step_scratch: usize) -> Result<Self> {
        static PROGRAMS: AtomicU64 = AtomicU64::new(0);
        let (op, id) = (problem.op(), PROGRAMS.fetch_add(1, Ordering::Relaxed));
        let arguments = op.slots().iter().flat_map(|&slot| {
            let whole =
                move |(item, &operand)| Whole { name: slot.name(), operand, argument: Some((slot, item)) };
            problem.operands(slot).iter().enumerate().map(whole)
        });
        let tensors = arguments.collect();
        let mut program = Self { problem, id, tensors, steps: Vec::new(), scratch_limit: None, step_scratch };
        op.program.expect("only an op with a program has this kernel")(&mut program).map_err(|error| {
            match error {
                Error::Invalid { op: other, .. } if other != op.name() => {
                    problem.invalid(format!("before step {}: {error}", program.steps.len()))
                }
                own => own,
            }
        })?;
        (0..program.steps.len()).try_for_each(|step| program.declare_outputs(step).map(drop))?;
        Ok(program)
    }

    /// The layouts and options of the call. Return one of its refusals, or any [`Refusal`], to turn the call down.
    pub fn problem(&self) -> &'p Problem {
        self.problem
    }

    /// The tensor in each of the op's `slots`, which must be set.
    pub fn tensors<const N: usize>(&self, slots: [Slot; N]) -> Result<[Variable; N]> {
        let tensor =
            |slot| self.optional(slot)?.ok_or_else(|| self.problem.invalid(format!("{slot} is missing")));
        let found = slots.into_iter().map(tensor).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| found[index]))
    }

    /// The tensor in a slot that may be unset.
    pub fn optional(&self, slot: Slot) -> Result<Option<Variable>> {
        self.require_own(slot, matches!(slot.kind(), SlotKind::Tensor(_)), "a tensor")?;
        Ok(self.arguments(slot).next())
    }

    /// The tensors in a list, which has none if it is unset.
    pub fn list(&self, slot: Slot) -> Result<Vec<Variable>> {
        self.require_own(slot, matches!(slot.kind(), SlotKind::List(_)), "a list")?;
        Ok(self.arguments(slot).collect())
    }

    /// A dense tensor in scratch. It has memory from the first step that uses it to the last.
    ///
    /// [`Output::temporary`](crate::Output::temporary) makes one with the layout that a step's op declares.
    pub fn temporary(&mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Result<Variable> {
        let invalid = |error| self.problem.invalid(format!("`{name}` has an unusable {error}"));
        let operand = Layout::new(dtype, shape).map_err(invalid)?.into();
        self.tensors.push(Whole { name, operand, argument: None });
        Ok(self.variable(self.tensors.len() - 1))
    }

    /// A [`temporary`](Self::temporary), if it `is_needed`.
    pub(super) fn temporary_if(
        &mut self,
        is_needed: bool,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Option<Variable>> {
        is_needed.then(|| self.temporary(name, dtype, shape)).transpose()
    }

    /// Appends a call of any op on the program's variables.
    pub fn step(&mut self, call: impl Into<Call<'p>>) -> Step<'_, 'p> {
        self.steps.push(Recorded { call: call.into(), scalars: Vec::new() });
        Step(self)
    }

    /// Asks to stay within `bytes`, and gives the room to leave in that for any one step's own scratch.
    ///
    /// That is known only once the steps are built. So it is 0 at first, and if the limit is overrun, the program is
    /// recorded again.
    pub(super) fn limit_scratch(&mut self, bytes: usize) -> usize {
        self.scratch_limit = Some(bytes);
        self.step_scratch
    }

    /// What the temporaries so far would take if none shared memory.
    pub(super) fn temporary_bytes(&self) -> usize {
        let temporaries = self.tensors.iter().filter(|whole| whole.argument.is_none());
        temporaries.map(|whole| placement::size(whole.operand.layout)).fold(0, usize::saturating_add)
    }

    fn require_own(&self, slot: Slot, has_kind: bool, kind: &str) -> Result<()> {
        match (self.problem.op().slots().contains(&slot), has_kind) {
            (true, true) => Ok(()),
            (true, false) => Err(self.problem.invalid(format!("{slot} does not hold {kind}"))),
            (false, _) => Err(self.problem.invalid(format!("{slot} is a slot of another op"))),
        }
    }

    /// The arguments come first among the tensors, in the order of their slots.
    fn arguments(&self, slot: Slot) -> impl Iterator<Item = Variable> {
        let count = |&slot: &Slot| self.problem.operands(slot).len();
        let first: usize = self.problem.op().slots()[..slot.index].iter().map(count).sum();
        (first..first + count(&slot)).map(|position| self.variable(position))
    }

    fn variable(&self, position: usize) -> Variable {
        let Whole { name, operand, .. } = self.tensors[position];
        let is_of_strided_argument = operand.layout.packing().is_none() && !operand.layout.is_contiguous();
        Variable { program: self.id, name, mem: Mem::new(position as u64), operand, is_of_strided_argument }
    }

    /// Makes a variable of each output of a step that was given as a new temporary.
    fn declare_outputs(&mut self, step: usize) -> Result<Vec<Variable>> {
        let mut declared = Vec::new();
        while let Some((slot, name)) = self.steps[step].call.next_temporary() {
            let layout = self.steps[step].call.output_layout(slot);
            let layout = layout.map_err(|error| in_step(self.problem.op(), step, error))?;
            let variable = self.temporary(name, layout.dtype(), layout.shape())?;
            self.steps[step].call.update(|call| call.output(slot, variable));
            declared.push(variable);
        }
        Ok(declared)
    }
}

impl Step<'_, '_> {
    /// Gives the step's slot `to` whatever the program's slot `from` holds. A tensor that is unset leaves it as it is.
    ///
    /// A scalar's value is read at each launch, so the two slots must have the same default and domain.
    pub fn pass(self, to: Slot, from: Slot) -> Self {
        let outer = self.0.problem;
        let is_own = outer.op().slots().contains(&from);
        let tensors = Vec::from_iter(is_own.then(|| self.0.arguments(from)).into_iter().flatten());
        let Recorded { call, scalars } = self.0.steps.last_mut().expect("a step was just added");
        scalars.retain(|&(index, _)| index != to.index);
        let (needed, found) = (to.kind(), from.kind());
        let is_alike = match needed {
            SlotKind::Scalar(..) | SlotKind::Choice(_) => needed == found,
            _ => discriminant(&needed) == discriminant(&found),
        };
        call.update(|call| match found {
            _ if !call.problem().op().slots().contains(&to) => {
                call.fail(format!("{to} is a slot of another op"))
            }
            _ if !is_own => call.fail(format!("{to} is passed {from}, which is not a slot of the program")),
            _ if !is_alike => {
                call.fail(format!("{to} is {needed:?}, but is passed {from}, which is {found:?}"))
            }
            SlotKind::Integer(_) | SlotKind::Choice(_) => call.integer(to, outer.integer(from)),
            SlotKind::Scalar(default, _) if !outer.has(from) => call.scalar(to, default),
            SlotKind::Scalar(..) => {
                scalars.push((to.index, from));
                call.scalar_at_launch(to)
            }
            _ if !outer.has(from) => call,
            SlotKind::Tensor(_) if to.is_written() => call.output(to, tensors[0]),
            SlotKind::Tensor(_) => call.input(to, tensors[0]),
            SlotKind::List(_) if to.is_written() => call.outputs(to, tensors),
            SlotKind::List(_) => call.inputs(to, tensors),
        });
        self
    }

    /// [`pass`](Self::pass) for each pair.
    pub(super) fn pass_all(self, pairs: impl IntoIterator<Item = (Slot, Slot)>) -> Self {
        pairs.into_iter().fold(self, |step, (to, from)| step.pass(to, from))
    }

    /// Gives the step's `slot` a variable, if there is one.
    pub(crate) fn set(self, slot: Slot, variable: Option<Variable>) -> Self {
        self.0.steps.last_mut().expect("a step was just added").call.update(|call| match variable {
            Some(variable) if slot.is_written() => call.output(slot, variable),
            Some(variable) => call.input(slot, variable),
            None => call,
        });
        self
    }

    /// The outputs that were given as [`Output::temporary`](crate::Output::temporary), in the order given.
    pub fn temporaries<const N: usize>(self) -> Result<[Variable; N]> {
        let (program, step) = (self.0.problem.op(), self.0.steps.len() - 1);
        self.0.declare_outputs(step)?.try_into().map_err(|found: Vec<_>| {
            let call = &self.0.steps[step].call;
            let miscount =
                || call.problem().invalid(format!("it makes {} temporaries, not {N}", found.len()));
            in_step(program, step, call.require_no_mistake().err().unwrap_or_else(miscount))
        })
    }
}

/// For kernary's own programs. What fails in one is a budget or a temporary's size, which another kernel of its op need
/// not mind, and so is a refusal.
pub(super) fn or_refusal(recorded: Result<()>) -> Result<()> {
    recorded.map_err(|error| match error {
        Error::Invalid { message, .. } => Refusal::new(message).into(),
        other => other,
    })
}

/// The error of a step as one of its program.
pub(super) fn in_step(program: &OpDef, step: usize, error: Error) -> Error {
    match error {
        Error::Invalid { op, message } => {
            Error::invalid(program.name(), format!("step {step} ({op}): {message}"))
        }
        Error::Unsupported { .. } => {
            Refusal::new(format!("needs a step that fails: in step {step}, {error}")).into()
        }
        other => other,
    }
}

/// How a [`Program`] turns a call down. The target that was asked puts the refusal among those of the op's kernels.
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Unsupported { op: "the call", device: "this device".into(), refusals: vec![refusal] }
    }
}

impl fmt::Display for Whole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.argument {
            Some((slot, item)) if matches!(slot.kind(), SlotKind::List(_)) => {
                write!(f, "`{}[{item}]`", self.name)
            }
            _ => write!(f, "`{}`", self.name),
        }
    }
}

impl fmt::Debug for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as ", self.problem)?;
        f.debug_list().entries(self.steps.iter().map(|step| &step.call)).finish()
    }
}
