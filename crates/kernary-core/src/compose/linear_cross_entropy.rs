//! Linear cross-entropy as products and cross-entropy over chunks of rows.

use super::chunking::{Chunking, Needs};
use super::{Program, Variable, placement};
use crate::DType::{F16, F32, I32, I64};
use crate::backend::{MAX_ALIGNMENT, Problem, Slot};
use crate::ops::linear_cross_entropy::*;
use crate::ops::{
    CopyInto, CrossEntropy, Embedding, Fill, Gemm, KeptRows, Reduction, cross_entropy as ce, gemm, kept_rows,
};
use crate::{Call, DType, Error, Refusal, Result};

/// The temporaries whose size follows the chunk's: logits, gathered rows, ones, and `dx` and `dweight` in f32.
const CHUNK_TEMPORARIES: usize = 5;
/// Every plan leaves this much for the steps' own scratch.
const STEP_SCRATCH: usize = gemm::LEAST_SCRATCH_LIMIT as usize;
/// Smaller vocabularies are not worth arranging for the matrix units.
const MANY_CLASSES: usize = 1024;
/// What each chunk's cross-entropy is passed.
const LOSS_OPTIONS: [(Slot, Slot); 9] = [
    (ce::CLASS_WEIGHT, CLASS_WEIGHT),
    (ce::DIVISOR, DIVISOR),
    (ce::REDUCTION, REDUCTION),
    (ce::IGNORE_INDEX, IGNORE_INDEX),
    (ce::LABEL_SMOOTHING, LABEL_SMOOTHING),
    (ce::Z_LOSS, Z_LOSS),
    (ce::SOFTCAP, SOFTCAP),
    (ce::LOGIT_SCALE, LOGIT_SCALE),
    (ce::GRAD_SCALE, GRAD_SCALE),
];

pub(crate) fn program(steps: &mut Program<'_>) -> Result<()> {
    let p = steps.problem();
    p.require_contiguous(&[LABELS, LOSS, DLOSS, BIAS, DBIAS])?;
    // What fails here is a budget or a temporary's size, which another kernel of the op need not mind.
    record(steps).map_err(|error| match error {
        Error::Invalid { message, .. } => Refusal::new(message).into(),
        other => other,
    })
}

fn record(steps: &mut Program<'_>) -> Result<()> {
    let mut layer = Layer::start(steps)?;
    let needs = layer.needs();
    let budget = match layer.p.integer(SCRATCH_BUDGET) {
        0 => needs.default_budget(),
        bytes => bytes.try_into().unwrap_or(usize::MAX),
    };
    let (extra, least) =
        (layer.steps.limit_scratch(budget).saturating_sub(STEP_SCRATCH), needs.least_budget());
    let chunking = needs.within(budget.saturating_sub(extra)).ok_or_else(|| {
        let least = least.saturating_add(extra);
        Refusal::new(format!("needs a {SCRATCH_BUDGET} of at least {least} bytes, got {budget}"))
    })?;
    // A workspace may take an eighth of what the budget has to spare.
    layer.multiply(chunking, STEP_SCRATCH + (budget - least) / 8)?;
    layer.finish()
}

/// The tensors that have a row for each token.
#[derive(Clone, Copy)]
struct Tokens {
    labels: Variable,
    /// These two are `None` when the loss is reduced.
    loss: Option<Variable>,
    dloss: Option<Variable>,
    dx: Option<Variable>,
}

/// The lists of [`KeptRows`].
#[derive(Clone, Copy)]
struct Compaction {
    rows: Variable,
    places: Variable,
}

struct Layer<'s, 'p> {
    p: &'p Problem,
    steps: &'s mut Program<'p>,
    dtype: DType,
    classes: usize,
    x: Variable,
    weight: Variable,
    given: Tokens,
    /// What the chunks work on: `given`, or compacted copies in scratch.
    tokens: Tokens,
    compaction: Option<Compaction>,
    /// Two running sums of the loss, used in turn, and the unit of an f16 gradient.
    scalars: Variable,
    dbias: Option<Variable>,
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

impl<'s, 'p> Layer<'s, 'p> {
    /// Everything before the chunks.
    fn start(steps: &'s mut Program<'p>) -> Result<Self> {
        let (p, [x, weight, labels]) = (steps.problem(), steps.tensors([X, WEIGHT, LABELS])?);
        let matrix = |slot, tensor: Variable| {
            let rows = p.rows(slot)?;
            tensor.reshape(&[rows.count, rows.width])
        };
        let (x, dx) = (matrix(X, x)?, steps.optional(DX)?.map(|dx| matrix(DX, dx)).transpose()?);
        let is_per_token = Arguments(p).reduction() == Reduction::None;
        let per_token = |slot| steps.optional(slot)?.filter(|_| is_per_token).map(flat).transpose();
        let given = Tokens { labels: flat(labels)?, loss: per_token(LOSS)?, dloss: per_token(DLOSS)?, dx };
        let (dtype, classes) = (x.dtype(), weight.shape()[0]);
        let scalars = steps.temporary("scalars", F32, &[3])?;
        let dbias = p.has(DBIAS).then(|| steps.temporary("dbias_sum", F32, &[classes])).transpose()?;
        let mut layer = Self {
            p,
            steps,
            dtype,
            classes,
            x,
            weight,
            given,
            tokens: given,
            compaction: None,
            scalars,
            dbias,
        };
        if let Some(bound) =
            usize::try_from(p.integer(MAX_KEPT_ROWS)).ok().filter(|&bound| bound < layer.rows())
        {
            layer.compact(bound)?;
        }
        Ok(layer)
    }

    fn rows(&self) -> usize {
        self.tokens.labels.layout().len()
    }

    fn hidden(&self) -> usize {
        self.x.shape()[1]
    }

    /// Rows of logits are padded, so that an odd vocabulary keeps the GEMM's fast kernels.
    fn logits_stride(&self) -> usize {
        self.classes.next_multiple_of(if self.classes < MANY_CLASSES { 8 } else { 64 })
    }

    /// The start and length of each range of classes that is multiplied on its own.
    ///
    /// Padding is not enough for cuBLASLt, whose fast kernels need the length in whole 16 bytes too: with 49155
    /// classes in one product, an H200 takes 18 times as long as with 49152.
    fn class_ranges(&self) -> Vec<(usize, usize)> {
        match self.classes % (MAX_ALIGNMENT / self.dtype.size()) {
            rest if rest == 0 || self.classes < MANY_CLASSES => vec![(0, self.classes)],
            rest => vec![(0, self.classes - rest), (self.classes - rest, rest)],
        }
    }

    /// Whether the ranges' parts of `dx` are summed in scratch, so that it is rounded only once.
    fn sums_dx(&self) -> bool {
        self.class_ranges().len() > 1 && self.p.dtype(DX).is_some_and(|dtype| dtype != F32)
    }

    fn compact(&mut self, bound: usize) -> Result<()> {
        let (steps, given) = (&mut *self.steps, self.given);
        let rows = steps.temporary("rows", I32, &[bound])?;
        let labels = steps.temporary("kept_labels", I64, &[bound])?;
        let places = steps.temporary("places", I32, given.labels.shape())?;
        steps
            .step(KeptRows::new(given.labels, rows, labels, places))
            .pass(kept_rows::IGNORE_INDEX, IGNORE_INDEX);

        // Ignored rows are gathered back from one more row, of zeros.
        let mut with_zero_row = |name, whole: Option<Variable>| -> Result<_> {
            let Some(whole) = whole else { return Ok(None) };
            let kept = steps.temporary(name, whole.dtype(), &[&[bound + 1], &whole.shape()[1..]].concat())?;
            steps.step(Fill::new(kept.narrow(0, bound, 1)?, 0.0));
            Ok(Some(kept))
        };
        let (loss, dx) = (with_zero_row("kept_loss", given.loss)?, with_zero_row("kept_dx", given.dx)?);
        let dloss = given.dloss.map(|_| steps.temporary("kept_dloss", F32, &[bound])).transpose()?;
        if let Some((whole, kept)) = given.dloss.zip(dloss) {
            steps.step(gather(whole, rows, kept)?);
        }
        self.tokens = Tokens { labels, loss, dloss, dx };
        self.compaction = Some(Compaction { rows, places });
        Ok(())
    }

    fn needs(&self) -> Needs {
        let gathered = if self.compaction.is_some() { self.hidden() } else { 0 };
        let elements =
            self.logits_stride().saturating_add(gathered).saturating_add(self.dbias.is_some().into());
        let rounded = self.p.optional(DWEIGHT).filter(|dweight| dweight.dtype() != F32);
        let dx_bytes = if self.sums_dx() { self.hidden().saturating_mul(F32.size()) } else { 0 };
        let slack = CHUNK_TEMPORARIES * placement::ALIGNMENT + STEP_SCRATCH;
        Needs {
            rows: self.rows(),
            per_row: elements.saturating_mul(self.dtype.size()).saturating_add(dx_bytes),
            fixed: self.steps.temporary_bytes().saturating_add(slack),
            accumulator: rounded.map_or(0, |dweight| dweight.len().saturating_mul(F32.size())),
        }
    }

    /// The chunks. No rows still make one, which writes the loss and the parameters' gradients.
    fn multiply(&mut self, chunking: Chunking, workspace: usize) -> Result<()> {
        let product = |gemm: Gemm<'p>, adds: bool| {
            Call::from(gemm.beta(f64::from(adds))).count(gemm::SCRATCH_LIMIT, workspace)
        };
        let (p, weight, dtype, ranges) = (self.p, self.weight, self.dtype, self.class_ranges());
        let (most, hidden, sums_dx) = (chunking.rows.min(self.rows()), self.hidden(), self.sums_dx());
        let (bias, dweight) = (self.steps.optional(BIAS)?, self.steps.optional(DWEIGHT)?);
        let logits = self.steps.temporary("logits", dtype, &[most, self.logits_stride()])?;
        let mut temporary = |is_needed: bool, name, dtype, shape: &[usize]| {
            is_needed.then(|| self.steps.temporary(name, dtype, shape)).transpose()
        };
        let gathered = temporary(self.compaction.is_some(), "kept_x", dtype, &[most, hidden])?;
        let ones = temporary(self.dbias.is_some(), "ones", dtype, &[most, 1])?;
        let accumulator = temporary(chunking.uses_accumulator, "dweight_sum", F32, weight.shape())?;
        let dx_sum = temporary(sums_dx, "dx_sum", F32, &[most, hidden])?;
        if let Some(ones) = ones {
            self.steps.step(Fill::new(ones, 1.0));
        }
        let sums = [accumulator.zip(dweight), self.dbias.zip(self.steps.optional(DBIAS)?)];
        for (sum, result) in sums.into_iter().flatten().filter(|_| p.has(ACCUMULATE)) {
            self.steps.step(CopyInto::new(result, sum));
        }
        let unit = self.gradient_unit()?;

        for (index, start) in (0..self.rows().max(1)).step_by(chunking.rows).enumerate() {
            let (len, adds) = (most.min(self.rows() - start), index > 0 || p.has(ACCUMULATE));
            let logits = logits.narrow(0, 0, len)?.narrow(1, 0, self.classes)?;
            let x = rows(gathered, 0, len)?.map_or_else(|| self.x.narrow(0, start, len), Ok)?;
            if let Some(compaction) = self.compaction {
                self.steps.step(gather(self.x, compaction.rows.narrow(0, start, len)?, x)?);
            }
            if let Some(bias) = bias {
                self.steps.step(CopyInto::new(bias.broadcast(logits.shape())?, logits));
            }
            for &(first, count) in &ranges {
                let weight = weight.narrow(0, first, count)?.transpose(0, 1)?;
                self.steps
                    .step(product(Gemm::new(x, weight, logits.narrow(1, first, count)?), bias.is_some()));
            }
            self.loss(index, start, logits)?;

            let (dx, dx_sum) = (rows(self.tokens.dx, start, len)?, rows(dx_sum, 0, len)?);
            let mut gradient = |gemm: Gemm<'p>, adds| {
                self.steps.step(product(unit.into_iter().fold(gemm, Gemm::device_alpha), adds));
            };
            for (part, &(first, count)) in ranges.iter().enumerate() {
                let g = logits.narrow(1, first, count)?;
                if let Some(dx) = dx_sum.or(dx) {
                    gradient(Gemm::new(g, weight.narrow(0, first, count)?, dx), part > 0);
                }
                if let Some(dweight) = rows(accumulator.or(dweight), first, count)? {
                    gradient(Gemm::new(g.transpose(0, 1)?, x, dweight), adds);
                }
                if let Some((dbias, ones)) = rows(self.dbias, first, count)?.zip(rows(ones, 0, len)?) {
                    gradient(Gemm::new(g.transpose(0, 1)?, ones, as_table(dbias)?), adds);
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

    fn has_gradient(&self) -> bool {
        [DX, DWEIGHT, DBIAS].into_iter().any(|slot| self.p.has(slot))
    }

    fn gradient_unit(&self) -> Result<Option<Variable>> {
        rows(Some(self.scalars).filter(|_| self.has_gradient() && self.dtype == F16), 2, 1)
    }

    /// The cross-entropy of chunk number `index`, which leaves any gradient in place of its `logits`.
    fn loss(&mut self, index: usize, start: usize, logits: Variable) -> Result<()> {
        let len = logits.shape()[0];
        let (loss, dloss, earlier) = match rows(self.tokens.loss, start, len)? {
            Some(loss) => (loss, rows(self.tokens.dloss, start, len)?, None),
            None => {
                let ([whole], sum) =
                    (self.steps.tensors([LOSS])?, |turn| self.scalars.narrow(0, turn % 2, 1));
                let loss = if start + len == self.rows() { whole } else { sum(index)? };
                (loss, self.steps.optional(DLOSS)?, index.checked_sub(1).map(sum).transpose()?)
            }
        };
        let new = if self.has_gradient() { CrossEntropy::in_place } else { CrossEntropy::new };
        let call = new(logits, self.tokens.labels.narrow(0, start, len)?, loss);
        let mut call = Call::from(dloss.into_iter().fold(call, CrossEntropy::dloss));
        call = call.input(ce::BATCH_LABELS, self.given.labels);
        call = earlier.into_iter().fold(call, |call, sum| call.input(ce::EARLIER_LOSS, sum));
        call =
            self.gradient_unit()?.into_iter().fold(call, |call, unit| call.output(ce::GRADIENT_UNIT, unit));
        LOSS_OPTIONS.into_iter().fold(self.steps.step(call), |step, (to, from)| step.pass(to, from));
        Ok(())
    }

    /// Spreads compacted results back over the batch.
    fn finish(self) -> Result<()> {
        if let Some(Compaction { places, .. }) = self.compaction {
            for (kept, whole) in [self.tokens.loss.zip(self.given.loss), self.tokens.dx.zip(self.given.dx)]
                .into_iter()
                .flatten()
            {
                self.steps.step(gather(kept, places, whole)?);
            }
        }
        Ok(())
    }
}
