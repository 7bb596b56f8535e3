//! An op as a sequence of graphs, and what an op's description is given.

use std::cell::RefCell;
use std::ops::Deref;

use kernary_core::backend::{Frame, Problem, Slot};
use kernary_core::formula::lowering::Uniform;
use kernary_core::{DType, FaultKind};

use crate::faults::RECORD_WORDS;
use crate::graph::{Blueprint, Elem, Float, Graph, Home, Int, Mask, Raw, Region, Section, Wide};
use crate::memory::ALIGNMENT;

/// The graphs of one problem, in the order of their launches.
#[derive(Default)]
pub(crate) struct Program {
    pub graphs: Vec<(Blueprint, Vec<Section>)>,
    pub scalars: Vec<Scalar>,
    /// The start of the workspace holds the scalars, and whatever one graph leaves for another.
    pub buffer_bytes: usize,
}

/// An f32 in the workspace that each launch sets, so that no recipe depends on its value.
pub(crate) struct Scalar {
    pub value: Box<dyn Fn(&Frame<'_>) -> f32 + Send + Sync>,
    pub offset: usize,
}

impl Program {
    pub fn describe(p: &Problem, describe: impl FnOnce(&Step<'_>)) -> Self {
        let program = RefCell::default();
        Step::new(p, &program).run(describe);
        let mut program = program.into_inner();
        let sections = || program.graphs.iter().flat_map(|(_, sections)| sections);
        let is_read = |offset| sections().any(|read| read.home == Home::Workspace && read.offset == offset);
        program.scalars.retain(|scalar| is_read(scalar.offset));
        program
    }

    pub fn push(&mut self, graph: Graph) {
        self.graphs.extend(Some(graph.finish()).filter(|(blueprint, _)| !blueprint.nodes.is_empty()));
    }
}

/// One graph of a program, with the problem's operands.
pub(crate) struct Step<'a> {
    pub p: &'a Problem,
    program: &'a RefCell<Program>,
    graph: Graph,
    /// Buffers that hold results, each with the strided region that it is for.
    to_spread: RefCell<Vec<(Region, Region)>>,
}

impl Deref for Step<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl<'a> Step<'a> {
    fn new(p: &'a Problem, program: &'a RefCell<Program>) -> Self {
        Self { p, program, graph: Graph::default(), to_spread: RefCell::default() }
    }

    fn run<T>(self, describe: impl FnOnce(&Step<'_>) -> T) -> T {
        let result = describe(&self);
        let mut program = self.program.borrow_mut();
        program.push(self.graph);
        for (buffer, region) in self.to_spread.into_inner() {
            let graph = Graph::default();
            graph.store(&region, graph.load(&buffer, &region.collapsed().shape()));
            program.push(graph);
        }
        result
    }

    /// Describes another graph, which runs before this one.
    pub fn earlier<T>(&self, describe: impl FnOnce(&Step<'_>) -> T) -> T {
        Step::new(self.p, self.program).run(describe)
    }

    pub fn flag(&self, slot: Slot) -> bool {
        self.p.integer(slot) != 0
    }

    pub fn region(&self, slot: Slot) -> Region {
        self.member(slot, 0)
    }

    /// The tensor at `index` in a list.
    pub fn member(&self, slot: Slot, index: usize) -> Region {
        Region::of(Home::Operand(slot, index), self.p.operands(slot)[index].layout)
    }

    /// Memory for one graph to pass a value to later ones.
    pub fn buffer(&self, elem: Elem, len: usize) -> Region {
        let bytes = &mut self.program.borrow_mut().buffer_bytes;
        let buffer = Region::dense(Home::Workspace, *bytes, elem, len);
        *bytes = bytes.saturating_add((len * elem.size()).next_multiple_of(ALIGNMENT));
        buffer
    }

    /// The shape of a tensor as a matrix with rows along its last dimension.
    pub fn matrix_shape(&self, slot: Slot) -> [usize; 2] {
        let layout = self.p.layout(slot);
        let (&width, leading) = layout.shape().split_last().unwrap_or((&1, &[]));
        [leading.iter().product(), width]
    }

    pub fn floats(&self, slot: Slot, shape: &[usize]) -> Float<'_> {
        self.load(&self.region(slot), shape).float()
    }

    pub fn matrix(&self, slot: Slot) -> Float<'_> {
        self.floats(slot, &self.matrix_shape(slot))
    }

    /// The elements of a slot that may be unset.
    pub fn vector(&self, slot: Slot) -> Option<Float<'_>> {
        self.p.optional(slot).map(|layout| self.floats(slot, &[layout.len()]))
    }

    /// The elements of a tensor of i32 or i64.
    pub fn integers(&self, slot: Slot) -> Wide<'_> {
        let (layout, region) = (self.p.layout(slot), self.region(slot));
        match layout.dtype() == DType::I64 {
            true => Wide::from_words(self.load(&region, &[layout.len(), 2]).int()),
            false => self.load(&region, &[layout.len()]).int().into(),
        }
    }

    /// The scalar as `[1]`. It is a tensor even at its default, so that passing through that compiles nothing.
    pub fn scalar(&self, slot: Slot) -> Float<'_> {
        self.derived(slot, |value| value)
    }

    /// A scalar that keeps a divisor from zero.
    pub fn epsilon(&self, slot: Slot) -> Float<'_> {
        self.set_by_launch(move |frame| normal(frame.scalar(slot) as f32))
    }

    pub fn uniform(&self, uniform: Uniform) -> Float<'_> {
        self.set_by_launch(move |frame| normal(uniform.value(frame)))
    }

    /// A function of a scalar that would lose precision in f32.
    pub fn derived(&self, slot: Slot, function: fn(f64) -> f64) -> Float<'_> {
        self.set_by_launch(move |frame| function(frame.scalar(slot)) as f32)
    }

    fn set_by_launch(&self, value: impl Fn(&Frame<'_>) -> f32 + Send + Sync + 'static) -> Float<'_> {
        let buffer = self.buffer(Elem::F32, 1);
        self.program.borrow_mut().scalars.push(Scalar { value: Box::new(value), offset: buffer.offset });
        self.load(&buffer, &[1]).float()
    }

    /// `value` times a scalar whose default is 1.
    pub fn scaled<'g>(&'g self, value: Float<'g>, factor: Slot) -> Float<'g> {
        if self.p.has(factor) { value * self.scalar(factor) } else { value }
    }

    /// Rounds `value` into `slot`, if that is set. If not, what only `value` needs is dropped.
    pub fn write<'g>(&'g self, slot: Slot, value: Float<'g>) {
        if self.p.has(slot) {
            let region = self.region(slot);
            self.put(&region, value.cast(region.elem));
        }
    }

    /// Synapse refuses a launch whose sections overlap, as those of two outputs in each other's gaps would. So an
    /// output with gaps is written to a buffer, and spread by a launch of its own.
    pub fn put<'g>(&'g self, region: &Region, value: Raw<'g>) {
        if region.is_dense() {
            return self.store(region, value);
        }
        let buffer = self.buffer(region.elem, region.len());
        self.store(&buffer, value);
        self.to_spread.borrow_mut().push((buffer, region.clone()));
    }

    /// Records a fault in the first row that `is_bad`, unless an earlier one has not been taken. `describe` gives
    /// that row's kind of fault and the value found.
    pub fn report<'g>(
        &'g self,
        is_bad: Mask<'g>,
        limit: usize,
        describe: impl FnOnce(Int<'g>) -> (Int<'g>, Wide<'g>),
    ) {
        let rows = is_bad.len();
        if rows == 0 {
            return;
        }
        let from_end = is_bad.select(self.constant(rows as i32) - self.range(rows), 0).max(&[0]);
        let row = self.constant(rows as i32) - from_end.at_least(1);
        let (kind, found) = describe(row);
        let region = Region::dense(Home::FaultRecord, 0, Elem::I32, RECORD_WORDS);
        let old = self.load(&region, &[RECORD_WORDS]).int();
        let new = Int::concat(0, &[kind, row, found.low, found.high, self.constant(limit as i32)]);
        self.store(&region, (from_end.greater(0) & old.slice(0, 0..1).equals(0)).select(new, old).raw());
    }

    /// [`report`](Self::report) for the first of `values` that `is_bad`.
    pub fn report_value<'g>(&'g self, kind: FaultKind, is_bad: Mask<'g>, values: Wide<'g>, limit: usize) {
        self.report(is_bad, limit, |row| (self.constant(kind as i32), values.gather(row)));
    }
}

/// Arithmetic may take a subnormal number for zero, and then divide by it, so that is rounded away from zero.
fn normal(number: f32) -> f32 {
    if number.is_subnormal() { f32::MIN_POSITIVE.copysign(number) } else { number }
}
