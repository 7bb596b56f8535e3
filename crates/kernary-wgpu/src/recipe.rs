//! A kernel as a sequence of dispatches, from choose to build.

use std::sync::Arc;

use kernary_core::backend::{Choice, Cost, KernelDef, MAX_ALIGNMENT, OpDef, Problem, Slot};
use kernary_core::{DType, Grade, Layout, Refusal, Result};

use crate::capabilities::{Capabilities, require};
use crate::dispatch::Dispatch;
use crate::launch::{Built, Step};
use crate::matrix::{Home, Matrix};
use crate::runtime::Runtime;
use crate::shader;

/// Broadcast operands take no memory, so nothing else bounds the runs that their sums are cut into.
const MAX_DISPATCHES: usize = 1 << 16;
/// Products reach 15 TFLOP/s on an H200, where a byte takes as long as four of their operations.
const MOST_OPERATIONS_A_BYTE: f64 = 16.0;

#[derive(Clone)]
pub(crate) enum Builder {
    Device(Arc<Runtime>),
    /// For a named target, which has no device: this is shown each shader.
    Offline(fn(&Dispatch, &str, &Capabilities) -> Result<()>),
}

#[derive(Clone)]
pub(crate) struct Gpu {
    pub capabilities: Capabilities,
    pub builder: Builder,
}

impl Gpu {
    /// A kernel whose `choose` fills a recipe.
    pub fn kernel(
        &self,
        name: &'static str,
        op: &'static OpDef,
        slots: &'static [Slot],
        choose: impl Fn(&Problem, &mut Recipe) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> KernelDef {
        let gpu = self.clone();
        KernelDef::new(name, op, slots, move |p| gpu.choose(p, |recipe| choose(p, recipe)))
    }

    pub fn choose(
        &self,
        p: &Problem,
        fill: impl FnOnce(&mut Recipe) -> Result<(), Refusal>,
    ) -> Result<Choice, Refusal> {
        let (capabilities, limit) = (self.capabilities, self.capabilities.buffer_bytes);
        // No such tensor can exist here, and this bounds the number of pieces that work is cut into.
        for &slot in p.op().slots() {
            for operand in p.operands(slot) {
                require(
                    format_args!("bytes for {slot}"),
                    operand.layout.span_bytes(),
                    "max_buffer_size",
                    limit,
                )?;
            }
        }
        let mut recipe =
            Recipe { capabilities, dispatches: Vec::new(), scratch_bytes: 0, packed_layout: None };
        fill(&mut recipe)?;
        require("bytes of scratch", recipe.scratch_bytes, "max_buffer_size", limit)?;
        let (builder, packed_layout) = (self.builder.clone(), recipe.packed_layout);
        let is_cooperative =
            recipe.dispatches.first().is_some_and(|first| shader::is_cooperative(first.kernel.imports));
        let Cost { bytes, operations, .. } = p.cost();
        let choice = Choice::of_recipe(
            (recipe, builder),
            |(recipe, _)| recipe.sources(),
            |(recipe, builder)| recipe.build(builder),
        );
        let choice = match !is_cooperative && operations > MOST_OPERATIONS_A_BYTE * bytes {
            true => choice.graded(
                Grade::LastResort,
                Some("uses no tensor or matrix cores, as a vendor's backend does"),
            ),
            false => choice,
        };
        Ok(packed_layout.into_iter().fold(choice, Choice::with_packed_layout))
    }
}

pub(crate) struct Recipe {
    pub capabilities: Capabilities,
    pub packed_layout: Option<Layout>,
    dispatches: Vec<Dispatch>,
    scratch_bytes: usize,
}

impl Recipe {
    /// Appends `dispatch`, unless it has no work.
    pub fn push(&mut self, dispatch: Dispatch) -> Result<(), Refusal> {
        if dispatch.workgroups > 0 {
            dispatch.check(&self.capabilities)?;
            if self.dispatches.len() == MAX_DISPATCHES {
                let way_out = "split the call, or raise its limit on scratch if it has one";
                return Err(Refusal::new(format!("needs over {MAX_DISPATCHES} dispatches; {way_out}")));
            }
            self.dispatches.push(dispatch);
        }
        Ok(())
    }

    /// A new contiguous matrix of f32, or of any words, in scratch.
    pub fn scratch(&mut self, rows: usize, width: usize) -> Matrix {
        let matrix = Matrix::new(Home::Scratch, MAX_ALIGNMENT, DType::F32, [rows, width], width);
        let offset = self.scratch_bytes;
        let end = offset.saturating_add(matrix.span_bytes());
        self.scratch_bytes = end.checked_next_multiple_of(MAX_ALIGNMENT).unwrap_or(usize::MAX);
        Matrix { offset, ..matrix }
    }

    /// The same with each row aligned to a quad.
    pub fn padded_scratch(&mut self, rows: usize, width: usize) -> Matrix {
        Matrix { width, ..self.scratch(rows, width.next_multiple_of(4)) }
    }

    fn sources(&self) -> Vec<String> {
        self.dispatches.iter().map(|dispatch| shader::source(dispatch, &self.capabilities)).collect()
    }

    fn build(self, builder: Builder) -> Result<Built> {
        let mut steps = Vec::new();
        for dispatch in self.dispatches {
            let source = shader::source(&dispatch, &self.capabilities);
            match &builder {
                Builder::Device(runtime) => {
                    let bindings = dispatch.binding_count(&self.capabilities);
                    let pipeline =
                        runtime.pipelines.get(&runtime.context, dispatch.name(), &source, bindings)?;
                    steps.push(Step::new(dispatch, pipeline, &self.capabilities));
                }
                Builder::Offline(inspect) => inspect(&dispatch, &source, &self.capabilities)?,
            }
        }
        let runtime = if let Builder::Device(runtime) = builder { Some(runtime) } else { None };
        Ok(Built { runtime, steps, scratch_bytes: self.scratch_bytes })
    }
}
