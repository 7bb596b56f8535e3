//! The choose and build steps of a program.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::dataflow::Dataflow;
use super::placement::place;
use super::program::{Program, Recorded, Whole, in_step};
use super::schedule::{Composed, Home, Schedule, Scheduled};
use crate::assessment::Assessment;
use crate::backend::{Kernel, Problem, SlotKind, Value};
use crate::target::Chosen;
use crate::{DType, Error, Layout, Result, Target};

/// Ends a program that has itself as a step, before the stack does.
const MAX_DEPTH: usize = 32;

/// A program that is checked, with a kernel chosen for each step.
pub(crate) struct Draft {
    pub schedule: Arc<Schedule>,
    /// One for each distinct problem among the steps.
    choices: Vec<(Problem, Chosen)>,
    scratch_limit: Option<usize>,
    depth: usize,
}

impl Draft {
    /// `depth` programs enclose this one. A refusal is an [`Error::Unsupported`].
    pub fn new(problem: &Problem, target: &Target, depth: usize) -> Result<Self> {
        if depth == MAX_DEPTH {
            return Err(problem.invalid(format!("programs may be nested only {MAX_DEPTH} deep")));
        }
        Self::of(Program::record(problem, 0)?, target, depth)
    }

    fn of(program: Program<'_>, target: &Target, depth: usize) -> Result<Self> {
        let Program { problem: outer, id, tensors, steps: recorded, scratch_limit, .. } = program;
        let (mut dataflow, mut steps) = (Dataflow::new(outer, &tensors), Vec::with_capacity(recorded.len()));
        // Each distinct problem with the first step that has it, and its position among them.
        let (mut distinct, mut positions) = (Vec::new(), HashMap::new());
        for (index, Recorded { call, scalars }) in recorded.into_iter().enumerate() {
            let fail = |error| in_step(outer.op(), index, error);
            let (problem, values) = call.into_step(id).map_err(fail)?;
            let kernel = positions.get(&problem).copied().unwrap_or(distinct.len());
            if kernel == distinct.len() {
                problem
                    .validate()
                    .map_err(|error| fail(with_variables(error, &problem, &values, &tensors)))?;
                positions.insert(problem.clone(), kernel);
                distinct.push((index, problem.clone()));
            }
            dataflow.follow(index, &problem, &values).map_err(fail)?;
            steps.push(Scheduled { op: problem.op(), kernel, values, scalars, scratch_offset: 0 });
        }
        let placement = place(&tensors, &dataflow.finish()?, steps.len());
        require_scalars_passed(outer, &steps)?;
        Layout::new(DType::U8, &[placement.ends.iter().copied().max().unwrap_or(0)])
            .map_err(|error| outer.invalid(format!("the temporaries have an unusable {error}")))?;
        steps.iter_mut().zip(placement.ends).for_each(|(step, end)| step.scratch_offset = end);

        let choose = |(index, problem)| match target.choose_step(&problem, depth + 1) {
            Ok(chosen) => Ok((problem, chosen)),
            Err(error) => Err(in_step(outer.op(), index, error)),
        };
        let choices = distinct.into_iter().map(choose).collect::<Result<Vec<_>>>()?;
        let home = |(whole, offset): (&Whole, _)| match whole.argument {
            Some((slot, item)) => Home::Argument(slot, item),
            None => Home::Scratch(offset),
        };
        let schedule = Schedule {
            op: outer.op(),
            homes: tensors.iter().zip(placement.offsets).map(home).collect(),
            kernels: choices.iter().map(|(_, chosen)| (chosen.name, chosen.schedule().cloned())).collect(),
            problems: choices.iter().map(|(problem, _)| problem.clone()).collect(),
            steps,
        };
        schedule.check_constant_scalars()?;
        Ok(Self { schedule: Arc::new(schedule), choices, scratch_limit, depth })
    }

    pub fn assessment(&self) -> Assessment {
        let mut steps = Vec::from_iter(self.choices.iter().map(|(_, chosen)| (&chosen.assessment, 0.0)));
        self.schedule.steps.iter().for_each(|step| steps[step.kernel].1 += 1.0);
        Assessment::of_program(&steps)
    }

    /// A step's own scratch, such as a GEMM's workspace, is known only now. If that overruns the program's limit, it is
    /// recorded again to make room.
    pub fn build(
        self,
        name: &str,
        problem: &Problem,
        target: &Target,
    ) -> Result<(Box<dyn Kernel>, Arc<Schedule>)> {
        let (limit, depth, mut reserved) = (self.scratch_limit.unwrap_or(usize::MAX), self.depth, 0);
        let mut composed = self.build_steps(target)?;
        while composed.scratch_bytes() > limit && composed.step_scratch_bytes() > reserved {
            reserved = composed.step_scratch_bytes();
            let smaller = Program::record(problem, reserved).and_then(|again| Self::of(again, target, depth));
            match smaller.and_then(|smaller| smaller.build_steps(target)) {
                Ok(smaller) => composed = smaller,
                Err(error) => log::warn!("{name} exceeds its scratch budget by a workspace: {error}"),
            }
        }
        let schedule = Arc::clone(&composed.schedule);
        Ok((Box::new(composed), schedule))
    }

    fn build_steps(self, target: &Target) -> Result<Composed> {
        let kernels = self.choices.into_iter().map(|(problem, chosen)| target.build(problem, chosen));
        Ok(Composed::new(self.schedule, kernels.collect::<Result<_>>()?))
    }
}

/// A program cannot see a scalar's value, so one that it does not pass on would be ignored.
fn require_scalars_passed(program: &Problem, steps: &[Scheduled]) -> Result<()> {
    let is_passed = |slot| steps.iter().flat_map(|step| &step.scalars).any(|&(_, from)| from == slot);
    let mut scalars = program.op().slots().iter().filter(|slot| matches!(slot.kind(), SlotKind::Scalar(..)));
    match scalars.find(|&&slot| program.has(slot) && !is_passed(slot)) {
        Some(slot) => Err(program.invalid(format!("{slot} is set, but no step is passed it"))),
        None => Ok(()),
    }
}

/// An op's rules speak of its slots. This adds which variable is in each that they name.
fn with_variables(error: Error, step: &Problem, values: &[Value], tensors: &[Whole]) -> Error {
    let Error::Invalid { op, mut message } = error else { return error };
    let named = step.tensors(values).filter(|(slot, ..)| {
        matches!(slot.kind(), SlotKind::Tensor(_)) && message.contains(&slot.to_string())
    });
    let notes =
        Vec::from_iter(named.map(|(slot, _, mem)| format!("{slot} is {}", tensors[mem.handle() as usize])));
    if !notes.is_empty() {
        message += &format!(" (here {})", notes.join(", "));
    }
    Error::invalid(op, message)
}
