//! The launch of a program.

use std::sync::Arc;

use super::program::in_step;
use crate::Result;
use crate::backend::{Frame, Kernel, Mem, OpDef, Problem, Slot, Value};
use crate::target::Built;

/// The steps of a program, and how each gets its arguments from those of a launch.
pub(crate) struct Schedule {
    pub(super) op: &'static OpDef,
    /// For each of the program's tensors.
    pub(super) homes: Vec<Home>,
    /// The name of each distinct kernel, and its own schedule if it is a program too.
    pub(super) kernels: Vec<(&'static str, Option<Arc<Schedule>>)>,
    /// What each of those was chosen for.
    pub(super) problems: Vec<Problem>,
    pub(super) steps: Vec<Scheduled>,
}

type Visit<'a> = dyn FnMut(&Problem, &[Value], Option<&Schedule>) -> Result<()> + 'a;

pub(super) enum Home {
    /// A slot, and a position in it.
    Argument(Slot, usize),
    Scratch(usize),
}

pub(super) struct Scheduled {
    pub op: &'static OpDef,
    pub kernel: usize,
    /// The handle of each tensor is the position of its home.
    pub values: Vec<Value>,
    /// The index of each value that is one of the launch's scalars.
    pub scalars: Vec<(usize, Slot)>,
    /// Where the step's own scratch starts, above the temporaries that are alive.
    pub scratch_offset: usize,
}

impl Schedule {
    /// The kernel of each step.
    pub fn step_kernels(&self) -> Vec<&'static str> {
        self.steps.iter().map(|step| self.kernels[step.kernel].0).collect()
    }

    /// Visits each step's problem, its scalars given the program's `values`, and its own schedule.
    pub fn try_for_each(&self, values: &[Value], visit: &mut Visit<'_>) -> Result<()> {
        let frame = Frame::of_scalars(self.op, values);
        let mut binder = Binder::new(self, &frame);
        self.steps.iter().try_for_each(|step| {
            visit(&self.problems[step.kernel], binder.bind(step), self.kernels[step.kernel].1.as_deref())
        })
    }

    /// The rules that relate the scalars of a step, for steps that are passed some of the program's `values`.
    pub fn check_scalars(&self, values: &[Value]) -> Result<()> {
        let frame = Frame::of_scalars(self.op, values);
        let mut binder = Binder::new(self, &frame);
        let mut varying = self.steps.iter().enumerate().filter(|(_, step)| !step.scalars.is_empty());
        varying.try_for_each(|(index, step)| self.check_step(index, binder.bind(step)))
    }

    /// The same rules, for the other steps.
    pub(super) fn check_constant_scalars(&self) -> Result<()> {
        let mut constant = self.steps.iter().enumerate().filter(|(_, step)| step.scalars.is_empty());
        constant.try_for_each(|(index, step)| self.check_step(index, &step.values))
    }

    fn check_step(&self, index: usize, values: &[Value]) -> Result<()> {
        let Scheduled { op, kernel, .. } = self.steps[index];
        (op.check_scalars)(&Frame::of_scalars(op, values))
            .and_then(|()| {
                self.kernels[kernel].1.as_ref().map_or(Ok(()), |inner| inner.check_scalars(values))
            })
            .map_err(|error| in_step(self.op, index, error))
    }
}

/// Gives one step after another its values, in the same buffers.
struct Binder<'a> {
    homes: &'a [Home],
    frame: &'a Frame<'a>,
    values: Vec<Value>,
    spare_lists: Vec<Vec<Mem>>,
}

impl<'a> Binder<'a> {
    fn new(schedule: &'a Schedule, frame: &'a Frame<'a>) -> Self {
        Self { homes: &schedule.homes, frame, values: Vec::new(), spare_lists: Vec::new() }
    }

    fn bind(&mut self, step: &Scheduled) -> &[Value] {
        let Self { homes, frame, values, spare_lists } = self;
        for value in values.drain(..) {
            if let Value::List(list) = value {
                spare_lists.push(list);
            }
        }
        let locate = |place: &Mem| {
            let whole = match homes[place.handle() as usize] {
                Home::Argument(slot, item) => frame.list(slot)[item],
                Home::Scratch(offset) => frame.scratch().advance(offset),
            };
            whole.advance(place.offset() as usize)
        };
        values.extend(step.values.iter().map(|value| match value {
            Value::Tensor(place) => Value::Tensor(locate(place)),
            Value::List(places) => {
                let mut list = spare_lists.pop().unwrap_or_default();
                list.clear();
                list.extend(places.iter().map(locate));
                Value::List(list)
            }
            Value::Scalar(_) | Value::Unset => value.clone(),
        }));
        step.scalars.iter().for_each(|&(index, from)| values[index] = Value::Scalar(frame.scalar(from)));
        values
    }
}

/// A built program.
pub(super) struct Composed {
    pub schedule: Arc<Schedule>,
    kernels: Vec<Arc<Built>>,
    scratch_bytes: usize,
}

impl Composed {
    pub fn new(schedule: Arc<Schedule>, kernels: Vec<Arc<Built>>) -> Self {
        let end = |step: &Scheduled| {
            step.scratch_offset.saturating_add(kernels[step.kernel].kernel.scratch_bytes())
        };
        Self { scratch_bytes: schedule.steps.iter().map(end).max().unwrap_or(0), schedule, kernels }
    }

    /// The most that any step needs for itself.
    pub fn step_scratch_bytes(&self) -> usize {
        self.kernels.iter().map(|built| built.kernel.scratch_bytes()).max().unwrap_or(0)
    }
}

#[allow(unsafe_code)]
impl Kernel for Composed {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let mut binder = Binder::new(&self.schedule, frame);
        for step in &self.schedule.steps {
            let (values, scratch) = (binder.bind(step), frame.scratch().advance(step.scratch_offset));
            // SAFETY: the kernel was built for these operands. Each is a view of one of the caller's tensors or of a
            // temporary, which has its part of the scratch to itself during this step. The dataflow was checked, so the
            // step writes no input, and nothing that it has in another slot.
            unsafe {
                self.kernels[step.kernel].kernel.launch(&Frame::new(
                    step.op,
                    values,
                    scratch,
                    frame.stream(),
                ))?
            };
        }
        Ok(())
    }
}
