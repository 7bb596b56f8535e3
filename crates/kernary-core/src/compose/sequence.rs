//! A sequence of calls that runs as one kernel.

use std::collections::HashSet;
use std::sync::Arc;

use crate::backend::{Frame, Kernel, OpDef, Operand, Problem, Slot, Value};
use crate::problem::Spec;
use crate::target::Built;
use crate::{DType, Layout, Refusal, Result, Target};

/// Buffers start at multiples of this, which suits every vendor's GEMM.
pub(super) const BUFFER_ALIGNMENT: usize = 256;

/// Part of one of the composed op's tensors, or of its scratch.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// `None` for scratch.
    home: Option<Slot>,
    offset: usize,
    operand: Operand,
}

impl Place {
    /// The tensor in `slot`, if there is one.
    pub fn of(p: &Problem, slot: Slot) -> Option<Self> {
        p.operands(slot).first().map(|&operand| Self { home: Some(slot), offset: 0, operand })
    }

    pub fn layout(self) -> Layout {
        self.operand.layout
    }

    /// The same memory with another shape and strides, which must stay within it.
    pub fn seen_as(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(self.part(0, Layout::strided(self.layout().dtype(), shape, strides)?))
    }

    /// `len` entries of the first dimension, from `start` on.
    pub fn rows(self, start: usize, len: usize) -> Result<Self> {
        self.layout().narrow(0, start, len).map(|(offset, layout)| self.part(offset, layout))
    }

    pub fn transposed(self) -> Result<Self> {
        Ok(self.part(0, self.layout().transpose(0, 1)?))
    }

    fn part(self, offset: usize, layout: Layout) -> Self {
        Self { offset: self.offset + offset, operand: self.operand.part(offset, layout), ..self }
    }
}

enum Binding {
    Place {
        home: Option<Slot>,
        offset: usize,
    },
    Constant(f64),
    /// The value of one of the composed op's scalars.
    Scalar(Slot),
}

/// One call of a sequence.
pub(super) struct Step {
    problem: Problem,
    bindings: Vec<(Slot, Binding)>,
}

impl Step {
    pub fn new(op: &'static OpDef) -> Self {
        Self { problem: Problem::new(op), bindings: Vec::new() }
    }

    fn bind(mut self, slot: Slot, spec: Spec, binding: Binding) -> Self {
        self.problem.specs[slot.index] = spec;
        self.bindings.push((slot, binding));
        self
    }

    pub fn tensor(self, slot: Slot, place: impl Into<Option<Place>>) -> Self {
        match place.into() {
            Some(Place { home, offset, operand }) => {
                self.bind(slot, Spec::Tensor(operand), Binding::Place { home, offset })
            }
            None => self,
        }
    }

    /// Sets an integer to other than its default.
    pub fn integer(mut self, slot: Slot, value: i64) -> Self {
        self.problem.specs[slot.index] = Spec::Integer(value);
        self
    }

    /// Sets a scalar whose default is 0 to 1, if `condition` holds.
    pub fn one_if(self, slot: Slot, condition: bool) -> Self {
        if condition { self.bind(slot, Spec::Scalar, Binding::Constant(1.0)) } else { self }
    }

    /// Passes on those of the composed op's arguments that have the names of `slots`, and their defaults too.
    pub fn passing_on(self, outer: &Problem, slots: &[Slot]) -> Self {
        slots.iter().fold(self, |mut step, &slot| {
            let from = outer.op().slot(slot.name()).expect("the composed op has this slot");
            match outer.specs[from.index] {
                Spec::Scalar => step.bind(slot, Spec::Scalar, Binding::Scalar(from)),
                Spec::Tensor(_) => step.tensor(slot, Place::of(outer, from)),
                ref other => {
                    step.problem.specs[slot.index] = other.clone();
                    step
                }
            }
        })
    }
}

/// Calls in order, with the scratch buffers that they pass data in.
#[derive(Default)]
pub(super) struct Sequence {
    steps: Vec<Step>,
    buffer_bytes: usize,
}

impl Sequence {
    /// A new contiguous buffer in scratch.
    pub fn buffer(&mut self, dtype: DType, shape: &[usize]) -> Result<Place> {
        let (offset, layout) = (self.buffer_bytes, Layout::new(dtype, shape)?);
        let end = offset.saturating_add(layout.span_bytes().next_multiple_of(BUFFER_ALIGNMENT));
        self.buffer_bytes = Layout::new(DType::U8, &[end])?.span_bytes();
        Ok(Place { home: None, offset, operand: layout.into() })
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    pub fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// Refuses unless `target` accepts every step.
    pub fn check(&self, target: &Target) -> Result<(), Refusal> {
        let mut seen = HashSet::new();
        for problem in self.steps.iter().map(|step| &step.problem).filter(|&problem| seen.insert(problem)) {
            target
                .choose(problem)
                .map_err(|error| Refusal::new(format!("needs a step that fails: {error}")))?;
        }
        Ok(())
    }

    pub fn build(self, target: &Target) -> Result<Composed> {
        let build = |step: Step| Ok((target.built(&step.problem)?, step.problem.op(), step.bindings));
        let steps = self.steps.into_iter().map(build).collect::<Result<_>>()?;
        Ok(Composed { steps, buffer_bytes: self.buffer_bytes })
    }
}

type BuiltStep = (Arc<Built>, &'static OpDef, Vec<(Slot, Binding)>);

/// A built sequence. Its scratch is its buffers, and then room for the scratch of any one step.
pub(super) struct Composed {
    steps: Vec<BuiltStep>,
    buffer_bytes: usize,
}

impl Composed {
    pub fn step_scratch_bytes(&self) -> usize {
        self.steps.iter().map(|(built, ..)| built.kernel.scratch_bytes()).max().unwrap_or(0)
    }
}

#[allow(unsafe_code)]
impl Kernel for Composed {
    fn scratch_bytes(&self) -> usize {
        self.buffer_bytes.saturating_add(self.step_scratch_bytes())
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let mut values = Vec::new();
        for (built, op, bindings) in &self.steps {
            values.clear();
            values.resize(op.slots().len(), Value::Unset);
            for (slot, binding) in bindings {
                values[slot.index] = match *binding {
                    Binding::Place { home, offset } => {
                        Value::Tensor(home.map_or(frame.scratch(), |home| frame.mem(home)).advance(offset))
                    }
                    Binding::Constant(value) => Value::Scalar(value),
                    Binding::Scalar(from) => Value::Scalar(frame.scalar(from)),
                };
            }
            let scratch = frame.scratch().advance(self.buffer_bytes);
            // SAFETY: each place lies within the tensor or buffer that it was cut from, which the caller
            // vouches for, and the step's kernel was built for exactly these operands.
            unsafe { built.kernel.launch(&Frame::new(op, &values, scratch, frame.stream()))? };
        }
        Ok(())
    }
}
