//! An output layer over chunks of rows: the products on either side of whatever is computed from the logits.

use std::ops::Range;

use super::chunking::{Chunking, Needs};
use super::program::or_refusal;
use super::{Program, Variable, placement};
use crate::DType::{F32, I32, I64};
use crate::backend::{MAX_ALIGNMENT, Problem, Slot};
use crate::ops::{CopyInto, Embedding, Fill, Gemm, KeptRows, families, gemm, kept_rows};
use crate::{Call, Refusal, Result};

/// The temporaries of a layer whose size follows the chunk's: logits, gathered rows, ones, and `dx` and `dweight` in f32.
const CHUNK_TEMPORARIES: usize = 5;
/// Every plan leaves this much for the steps' own scratch.
const STEP_SCRATCH: usize = gemm::LEAST_SCRATCH_LIMIT as usize;
/// Smaller vocabularies are not worth arranging for the matrix units.
const MANY_CLASSES: usize = 1024;

/// Where a chunk's step leaves the gradient of its logits.
#[derive(Clone, Copy)]
pub(super) enum Gradient {
    /// Over the logits, and divided by the one f32 in `unit` if there is one.
    InPlace {
        unit: Option<Variable>,
    },
    Apart,
}

/// Some rows, with their logits.
pub(super) struct Chunk {
    pub index: usize,
    pub is_last: bool,
    pub logits: Variable,
    pub teacher_logits: Option<Variable>,
    /// If a gradient is wanted.
    pub dlogits: Option<Variable>,
    rows: Range<usize>,
}

impl Chunk {
    /// Its part of a tensor that has a row for each token.
    pub fn part(&self, tensor: Variable) -> Result<Variable> {
        tensor.narrow(0, self.rows.start, self.rows.len())
    }

    pub fn optional(&self, tensor: Option<Variable>) -> Result<Option<Variable>> {
        tensor.map(|tensor| self.part(tensor)).transpose()
    }
}

/// The lists of [`KeptRows`].
#[derive(Clone, Copy)]
struct Compaction {
    rows: Variable,
    places: Variable,
}

/// The operands of a student's or a teacher's logits.
#[derive(Clone, Copy)]
struct Layer {
    x: Variable,
    weight: Variable,
    bias: Option<Variable>,
}

/// A layer with the memory for a chunk.
struct Projection {
    layer: Layer,
    logits: Variable,
    gathered: Option<Variable>,
}

pub(super) struct Head<'s, 'p> {
    pub steps: &'s mut Program<'p>,
    /// The labels of the whole batch, and of the rows that the chunks cover.
    pub batch_labels: Option<Variable>,
    pub labels: Option<Variable>,
    p: &'p Problem,
    slots: &'static families::Head,
    student: Layer,
    teacher: Option<Layer>,
    rows: usize,
    compaction: Option<Compaction>,
    /// Each compacted output, with the caller's tensor.
    to_spread: Vec<(Variable, Variable)>,
    /// What a product may take for itself.
    workspace: usize,
}

fn flat(tensor: Variable) -> Result<Variable> {
    tensor.reshape(&[tensor.layout().len()])
}

fn rows(tensor: Option<Variable>, start: usize, len: usize) -> Result<Option<Variable>> {
    tensor.map(|tensor| tensor.narrow(0, start, len)).transpose()
}

/// A vector as a table with rows of one element; a matrix as it is.
fn as_table(tensor: Variable) -> Result<Variable> {
    if let &[len] = tensor.shape() { tensor.reshape(&[len, 1]) } else { Ok(tensor) }
}

fn gather<'p>(table: Variable, indices: Variable, y: Variable) -> Result<Embedding<'p>> {
    Ok(Embedding::new(as_table(table)?, indices, as_table(y)?))
}

/// The tensor in a slot of the family, which the op may lack.
fn tensor(steps: &Program<'_>, slot: Slot) -> Result<Option<Variable>> {
    if slot.exists() { steps.optional(slot) } else { Ok(None) }
}

fn matrix(steps: &Program<'_>, slot: Slot) -> Result<Option<Variable>> {
    let Some(tensor) = tensor(steps, slot)? else { return Ok(None) };
    let rows = steps.problem().rows(slot)?;
    tensor.reshape(&[rows.count, rows.width]).map(Some)
}

impl Layer {
    fn of(steps: &Program<'_>, [x, weight, bias]: [Slot; 3]) -> Result<Option<Self>> {
        let (operands, bias) = (matrix(steps, x)?.zip(tensor(steps, weight)?), tensor(steps, bias)?);
        Ok(operands.map(|(x, weight)| Self { x, weight, bias }))
    }

    fn classes(self) -> usize {
        self.weight.shape()[0]
    }

    fn hidden(self) -> usize {
        self.x.shape()[1]
    }

    /// Rows of logits are padded, so that an odd vocabulary keeps the GEMM's fast kernels.
    fn logits_stride(self) -> usize {
        self.classes().next_multiple_of(if self.classes() < MANY_CLASSES { 8 } else { 64 })
    }

    /// The start and length of each range of classes that is multiplied on its own.
    ///
    /// Padding is not enough for cuBLASLt, whose fast kernels need the length in whole 16 bytes too: with 49155
    /// classes in one product, an H200 takes 18 times as long as with 49152.
    fn class_ranges(self) -> Vec<(usize, usize)> {
        let classes = self.classes();
        match classes % (MAX_ALIGNMENT / self.x.dtype().size()) {
            rest if rest == 0 || classes < MANY_CLASSES => vec![(0, classes)],
            rest => vec![(0, classes - rest), (classes - rest, rest)],
        }
    }
}

impl<'s, 'p> Head<'s, 'p> {
    /// Records the program of an op of the family [`Head`](families::Head). `record` ends in [`run`](Self::run).
    pub fn record(steps: &'s mut Program<'p>, record: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        or_refusal(Self::start(steps).and_then(record))
    }

    fn start(steps: &'s mut Program<'p>) -> Result<Self> {
        let (p, slots) = (steps.problem(), families::Head::of(steps.problem().op()));
        p.require_contiguous(&[slots.labels, slots.bias, slots.teacher_bias, slots.dbias])?;
        let student = Layer::of(steps, [slots.x, slots.weight, slots.bias])?.expect("those are required");
        let teacher = Layer::of(steps, [slots.teacher_x, slots.teacher_weight, slots.teacher_bias])?;
        let batch_labels = tensor(steps, slots.labels)?.map(flat).transpose()?;
        let (mut labels, mut rows, mut compaction) = (batch_labels, student.x.shape()[0], None);
        let bound = usize::try_from(p.integer(slots.max_kept_rows)).ok().filter(|&bound| bound < rows);
        if let Some((given, bound)) = batch_labels.zip(bound) {
            let kept = steps.temporary("rows", I32, &[bound])?;
            let kept_labels = steps.temporary("kept_labels", I64, &[bound])?;
            let places = steps.temporary("places", I32, &[rows])?;
            steps
                .step(KeptRows::new(given, kept, kept_labels, places))
                .pass(kept_rows::IGNORE_INDEX, slots.ignore_index);
            (labels, rows, compaction) = (Some(kept_labels), bound, Some(Compaction { rows: kept, places }));
        }
        let (to_spread, workspace) = (Vec::new(), STEP_SCRATCH);
        Ok(Self {
            steps,
            batch_labels,
            labels,
            p,
            slots,
            student,
            teacher,
            rows,
            compaction,
            to_spread,
            workspace,
        })
    }

    pub fn has_gradient(&self) -> bool {
        [self.slots.dx, self.slots.dweight, self.slots.dbias].into_iter().any(|slot| self.p.has(slot))
    }

    /// An input with an f32 for each token, as a vector over the rows that the chunks cover.
    pub fn input(&mut self, slot: Slot) -> Result<Option<Variable>> {
        let whole = self.steps.optional(slot)?.map(flat).transpose()?;
        let Some((whole, compaction)) = whole.zip(self.compaction) else { return Ok(whole) };
        let kept = self.steps.temporary(slot.name(), F32, &[self.rows])?;
        self.steps.step(gather(whole, compaction.rows, kept)?);
        Ok(Some(kept))
    }

    /// The same for an output, in which a row that is left out gets the value `ignored`.
    pub fn output(&mut self, slot: Slot, ignored: f64) -> Result<Option<Variable>> {
        let whole = self.steps.optional(slot)?.map(flat).transpose()?;
        self.compacted(slot, whole, ignored)
    }

    fn compacted(&mut self, slot: Slot, whole: Option<Variable>, ignored: f64) -> Result<Option<Variable>> {
        let Some((whole, _)) = whole.zip(self.compaction) else { return Ok(whole) };
        // Ignored rows are gathered back from one more row.
        let shape = [&[self.rows + 1], &whole.shape()[1..]].concat();
        let kept = self.steps.temporary(slot.name(), whole.dtype(), &shape)?;
        self.steps.step(Fill::new(kept.narrow(0, self.rows, 1)?, ignored));
        self.to_spread.push((kept, whole));
        Ok(Some(kept))
    }

    /// Makes the logits of each chunk, lets `step` use them, and takes their gradient on to the layer's operands.
    pub fn run(
        mut self,
        gradient: Gradient,
        step: impl FnMut(&mut Program<'p>, &Chunk) -> Result<()>,
    ) -> Result<()> {
        let dx = self.compacted(self.slots.dx, matrix(self.steps, self.slots.dx)?, 0.0)?;
        let has_dbias = self.p.has(self.slots.dbias);
        let dbias_sum = self.steps.temporary_if(has_dbias, "dbias_sum", F32, &[self.student.classes()])?;
        let chunking = self.fit_budget(gradient)?;
        self.chunks(chunking, gradient, [dx, dbias_sum], step)?;
        if let Some(Compaction { places, .. }) = self.compaction {
            for (kept, whole) in self.to_spread {
                self.steps.step(gather(kept, places, whole)?);
            }
        }
        Ok(())
    }

    /// Whether the ranges' parts of `dx` are summed in scratch, so that it is rounded only once.
    fn sums_dx(&self) -> bool {
        self.student.class_ranges().len() > 1 && self.p.dtype(self.slots.dx).is_some_and(|dtype| dtype != F32)
    }

    fn needs_dlogits(&self, gradient: Gradient) -> bool {
        matches!(gradient, Gradient::Apart) && self.has_gradient()
    }

    fn needs(&self, gradient: Gradient) -> Needs {
        let Self { student, teacher, .. } = *self;
        let (size, needs_dlogits) = (student.x.dtype().size(), self.needs_dlogits(gradient));
        // The elements in a row of each temporary that is needed, and their size.
        let mut parts = vec![
            (if needs_dlogits { student.logits_stride() } else { 0 }, size),
            (self.p.has(self.slots.dbias).into(), size),
            (if self.sums_dx() { student.hidden() } else { 0 }, F32.size()),
        ];
        for layer in [student].into_iter().chain(teacher) {
            let gathered = if self.compaction.is_some() { layer.hidden() } else { 0 };
            parts.push((layer.logits_stride().saturating_add(gathered), layer.x.dtype().size()));
        }
        let temporaries = CHUNK_TEMPORARIES + usize::from(needs_dlogits) + 2 * usize::from(teacher.is_some());
        let rounded = self.p.optional(self.slots.dweight).filter(|dweight| dweight.dtype() != F32);
        Needs {
            rows: self.rows,
            per_row: parts
                .into_iter()
                .map(|(len, size)| len.saturating_mul(size))
                .fold(0, usize::saturating_add),
            fixed: self
                .steps
                .temporary_bytes()
                .saturating_add(temporaries * placement::ALIGNMENT + STEP_SCRATCH),
            accumulator: rounded.map_or(0, |dweight| dweight.len().saturating_mul(F32.size())),
        }
    }

    fn fit_budget(&mut self, gradient: Gradient) -> Result<Chunking> {
        let (needs, slot) = (self.needs(gradient), self.slots.scratch_budget);
        let budget = match self.p.integer(slot) {
            0 => needs.default_budget(),
            bytes => bytes.try_into().unwrap_or(usize::MAX),
        };
        let (extra, least) =
            (self.steps.limit_scratch(budget).saturating_sub(STEP_SCRATCH), needs.least_budget());
        let chunking = needs.within(budget.saturating_sub(extra)).ok_or_else(|| {
            let least = least.saturating_add(extra);
            Refusal::new(format!("needs a {slot} of at least {least} bytes, got {budget}"))
        })?;
        // A workspace may take an eighth of what the budget has to spare.
        self.workspace += (budget - least) / 8;
        Ok(chunking)
    }

    fn multiply(&mut self, gemm: Gemm<'p>, adds: bool) {
        self.steps.step(Call::from(gemm.beta(f64::from(adds))).count(gemm::SCRATCH_LIMIT, self.workspace));
    }

    fn logits(&mut self, name: &'static str, layer: Layer, rows: usize) -> Result<Variable> {
        self.steps.temporary(name, layer.x.dtype(), &[rows, layer.logits_stride()])?.narrow(
            1,
            0,
            layer.classes(),
        )
    }

    fn projection(&mut self, layer: Layer, rows: usize) -> Result<Projection> {
        let (logits, shape) = (self.logits("logits", layer, rows)?, [rows, layer.hidden()]);
        let gathered =
            self.steps.temporary_if(self.compaction.is_some(), "kept_x", layer.x.dtype(), &shape)?;
        Ok(Projection { layer, logits, gathered })
    }

    /// The hidden states of `len` rows from `start` on, and their logits.
    fn project(&mut self, projection: &Projection, start: usize, len: usize) -> Result<[Variable; 2]> {
        let (layer, logits) = (projection.layer, projection.logits.narrow(0, 0, len)?);
        let x = rows(projection.gathered, 0, len)?.map_or_else(|| layer.x.narrow(0, start, len), Ok)?;
        if let Some(compaction) = self.compaction {
            self.steps.step(gather(layer.x, compaction.rows.narrow(0, start, len)?, x)?);
        }
        if let Some(bias) = layer.bias {
            self.steps.step(CopyInto::new(bias.broadcast(logits.shape())?, logits));
        }
        for (first, count) in layer.class_ranges() {
            let weight = layer.weight.narrow(0, first, count)?.transpose(0, 1)?;
            self.multiply(Gemm::new(x, weight, logits.narrow(1, first, count)?), layer.bias.is_some());
        }
        Ok([x, logits])
    }

    /// No rows still make one chunk, which writes a reduced loss and the parameters' gradients.
    fn chunks(
        &mut self,
        chunking: Chunking,
        gradient: Gradient,
        [dx, dbias_sum]: [Option<Variable>; 2],
        mut step: impl FnMut(&mut Program<'p>, &Chunk) -> Result<()>,
    ) -> Result<()> {
        let (layer, most, accumulates) =
            (self.student, chunking.rows.min(self.rows), self.p.has(self.slots.accumulate));
        let (student, teacher) =
            (self.projection(layer, most)?, self.teacher.map(|it| self.projection(it, most)).transpose()?);
        let (dlogits, unit) = match gradient {
            _ if !self.has_gradient() => (None, None),
            Gradient::InPlace { unit } => (Some(student.logits), unit),
            Gradient::Apart => (Some(self.logits("dlogits", layer, most)?), None),
        };
        let (sums_dx, steps) = (self.sums_dx(), &mut *self.steps);
        let ones = steps.temporary_if(dbias_sum.is_some(), "ones", layer.x.dtype(), &[most, 1])?;
        let accumulator =
            steps.temporary_if(chunking.uses_accumulator, "dweight_sum", F32, layer.weight.shape())?;
        let dx_sum = steps.temporary_if(sums_dx, "dx_sum", F32, &[most, layer.hidden()])?;
        if let Some(ones) = ones {
            steps.step(Fill::new(ones, 1.0));
        }
        let dweight = tensor(steps, self.slots.dweight)?;
        let sums = [accumulator.zip(dweight), dbias_sum.zip(tensor(steps, self.slots.dbias)?)];
        for (sum, result) in sums.into_iter().flatten().filter(|_| accumulates) {
            steps.step(CopyInto::new(result, sum));
        }

        for (index, start) in (0..self.rows.max(1)).step_by(chunking.rows).enumerate() {
            let (len, adds) = (most.min(self.rows - start), index > 0 || accumulates);
            let [x, logits] = self.project(&student, start, len)?;
            let teacher_logits =
                teacher.as_ref().map(|it| self.project(it, start, len)).transpose()?.map(|[_, it]| it);
            let (dlogits, is_last) = (rows(dlogits, 0, len)?, start + len == self.rows);
            step(
                self.steps,
                &Chunk { index, is_last, logits, teacher_logits, dlogits, rows: start..start + len },
            )?;

            let Some(dlogits) = dlogits else { continue };
            let (dx, dx_sum) = (rows(dx, start, len)?, rows(dx_sum, 0, len)?);
            let mut multiply =
                |gemm: Gemm<'p>, adds| self.multiply(unit.into_iter().fold(gemm, Gemm::device_alpha), adds);
            for (part, (first, count)) in layer.class_ranges().into_iter().enumerate() {
                let g = dlogits.narrow(1, first, count)?;
                if let Some(dx) = dx_sum.or(dx) {
                    multiply(Gemm::new(g, layer.weight.narrow(0, first, count)?, dx), part > 0);
                }
                if let Some(dweight) = rows(accumulator.or(dweight), first, count)? {
                    multiply(Gemm::new(g.transpose(0, 1)?, x, dweight), adds);
                }
                if let Some((dbias, ones)) = rows(dbias_sum, first, count)?.zip(rows(ones, 0, len)?) {
                    multiply(Gemm::new(g.transpose(0, 1)?, ones, as_table(dbias)?), adds);
                }
            }
            if let Some((sum, dx)) = dx_sum.zip(dx) {
                self.steps.step(CopyInto::new(sum, dx));
            }
        }
        for (sum, result) in sums.into_iter().flatten() {
            self.steps.step(CopyInto::new(sum, result));
        }
        Ok(())
    }
}
