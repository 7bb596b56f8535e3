//! Linear cross-entropy as products and cross-entropy over chunks of rows.

use super::chunking::{Chunking, Needs};
use super::sequence::{BUFFER_ALIGNMENT, Composed, Place, Sequence, Step};
use crate::DType::{F16, F32, I32, I64};
use crate::backend::{Choice, Kernel, KernelDef, MAX_ALIGNMENT, Problem, Slot};
use crate::ops::linear_cross_entropy::*;
use crate::ops::{Reduction, copy, cross_entropy as ce, embedding, fill, gemm, kept_rows};
use crate::{DType, Error, Refusal, Result, Target};

/// The buffers whose size follows the chunk's: logits, gathered rows, ones, and `dx` and `dweight` in f32.
const CHUNK_BUFFERS: usize = 5;
/// Every plan leaves this much for the steps' own scratch.
const STEP_SCRATCH: usize = gemm::LEAST_SCRATCH_LIMIT as usize;
/// Smaller vocabularies are not worth arranging for the matrix units.
const MANY_CLASSES: usize = 1024;

pub(super) fn kernel() -> KernelDef {
    KernelDef::composed("linear_cross_entropy/composed", &OP, |p, target| {
        p.require_contiguous(&[LABELS, LOSS, DLOSS, BIAS, DBIAS])?;
        [X, DX].into_iter().filter(|&slot| p.has(slot)).try_for_each(|slot| p.rows(slot).map(drop))?;
        let sequence = plan(p, STEP_SCRATCH).map_err(|error| match error {
            Error::Invalid { message, .. } => Refusal::new(message),
            other => Refusal::new(other.to_string()),
        })?;
        sequence.check(target)?;
        let p = p.clone();
        Ok(Choice::on_target(move |target| build(&p, target, sequence)))
    })
}

/// A step's own scratch, such as a GEMM's workspace, is known only once it is built. If that overruns the
/// budget, the chunks shrink to make room.
fn build(p: &Problem, target: &Target, sequence: Sequence) -> Result<Composed> {
    let (mut composed, mut reserved) = (sequence.build(target)?, STEP_SCRATCH);
    let budget = Layer::start(p)?.budget();
    while composed.scratch_bytes() > budget && composed.step_scratch_bytes() > reserved {
        reserved = composed.step_scratch_bytes();
        match plan(p, reserved).and_then(|smaller| smaller.build(target)) {
            Ok(smaller) => composed = smaller,
            Err(error) => {
                log::warn!("linear_cross_entropy exceeds its scratch budget by a workspace: {error}")
            }
        }
    }
    Ok(composed)
}

fn plan(p: &Problem, reserved: usize) -> Result<Sequence> {
    let mut layer = Layer::start(p)?;
    let (needs, budget) = (layer.needs(), layer.budget());
    let (extra, least) = (reserved - STEP_SCRATCH, needs.least_budget());
    let chunking = needs.within(budget.saturating_sub(extra)).ok_or_else(|| {
        let least = least.saturating_add(extra);
        p.invalid(format!("needs a {SCRATCH_BUDGET} of at least {least} bytes, got {budget}"))
    })?;
    // A workspace may take an eighth of what the budget has to spare.
    layer.multiply(chunking, (STEP_SCRATCH + (budget - least) / 8) as i64)?;
    layer.finish()
}

/// The tensors that have a row for each token.
#[derive(Clone, Copy)]
struct Tokens {
    labels: Place,
    /// These two are `None` when the loss is reduced.
    loss: Option<Place>,
    dloss: Option<Place>,
    dx: Option<Place>,
}

/// The lists of [`kept_rows`].
#[derive(Clone, Copy)]
struct Compaction {
    rows: Place,
    places: Place,
}

struct Layer<'a> {
    p: &'a Problem,
    steps: Sequence,
    dtype: DType,
    classes: usize,
    x: Place,
    given: Tokens,
    /// What the chunks work on: `given`, or compacted copies in scratch.
    tokens: Tokens,
    compaction: Option<Compaction>,
    /// Two running sums of the loss, used in turn, and the unit of an f16 gradient.
    scalars: Place,
    dbias: Option<Place>,
}

fn matrix(p: &Problem, slot: Slot) -> Result<Option<Place>> {
    let rows = p.optional(slot).and_then(|layout| layout.rows());
    Place::of(p, slot)
        .zip(rows)
        .map(|(place, r)| place.seen_as(&[r.count, r.width], &[r.stride, 1]))
        .transpose()
}

fn flat(p: &Problem, slot: Slot) -> Result<Option<Place>> {
    Place::of(p, slot).map(|place| place.seen_as(&[place.layout().len()], &[1])).transpose()
}

/// A vector as a table with rows of one element; a matrix as it is.
fn as_table(place: Place) -> Result<Place> {
    if let &[len] = place.layout().shape() { place.seen_as(&[len, 1], &[1, 1]) } else { Ok(place) }
}

fn gather(table: Place, indices: Place, y: Place) -> Result<Step> {
    let step = Step::new(&embedding::OP).tensor(embedding::TABLE, as_table(table)?);
    Ok(step.tensor(embedding::INDICES, indices).tensor(embedding::Y, as_table(y)?))
}

fn copy(src: Place, dst: Place) -> Step {
    Step::new(&copy::OP).tensor(copy::SRC, src).tensor(copy::DST, dst)
}

fn product(a: Place, b: Place, c: Place, accumulate: bool) -> Step {
    Step::new(&gemm::OP)
        .tensor(gemm::A, a)
        .tensor(gemm::B, b)
        .tensor(gemm::C, c)
        .one_if(gemm::BETA, accumulate)
}

impl<'a> Layer<'a> {
    /// Everything before the chunks.
    fn start(p: &'a Problem) -> Result<Self> {
        let (x, labels) = matrix(p, X)?.zip(flat(p, LABELS)?).expect("required, and checked by choose");
        let is_per_token = Reduction::of(p, REDUCTION) == Reduction::None;
        let per_token = |slot| flat(p, slot).map(|place| place.filter(|_| is_per_token));
        let given = Tokens { labels, loss: per_token(LOSS)?, dloss: per_token(DLOSS)?, dx: matrix(p, DX)? };
        let (mut steps, classes) = (Sequence::default(), p.layout(WEIGHT).shape()[0]);
        let scalars = steps.buffer(F32, &[3])?;
        let dbias = p.has(DBIAS).then(|| steps.buffer(F32, &[classes])).transpose()?;
        let dtype = x.layout().dtype();
        let mut layer =
            Self { p, steps, dtype, classes, x, given, tokens: given, compaction: None, scalars, dbias };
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
        self.x.layout().shape()[1]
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
        let (steps, given) = (&mut self.steps, self.given);
        let (rows, labels) = (steps.buffer(I32, &[bound])?, steps.buffer(I64, &[bound])?);
        let places = steps.buffer(I32, given.labels.layout().shape())?;
        let lists = Step::new(&kept_rows::OP).tensor(kept_rows::ROWS, rows).tensor(kept_rows::PLACES, places);
        let lists = lists.tensor(kept_rows::LABELS, given.labels).tensor(kept_rows::KEPT_LABELS, labels);
        steps.push(lists.passing_on(self.p, &[kept_rows::IGNORE_INDEX]));

        // Ignored rows are gathered back from one more row, of zeros.
        let mut with_zero_row = |whole: Place| -> Result<Place> {
            let shape = [&[bound + 1], &whole.layout().shape()[1..]].concat();
            let buffer = steps.buffer(whole.layout().dtype(), &shape)?;
            steps.push(Step::new(&fill::OP).tensor(fill::DST, buffer.rows(bound, 1)?));
            Ok(buffer)
        };
        let (loss, dx) =
            (given.loss.map(&mut with_zero_row).transpose()?, given.dx.map(with_zero_row).transpose()?);
        let dloss = given.dloss.map(|_| steps.buffer(F32, &[bound])).transpose()?;
        if let Some((whole, kept)) = given.dloss.zip(dloss) {
            steps.push(gather(whole, rows, kept)?);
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
        Needs {
            rows: self.rows(),
            per_row: elements.saturating_mul(self.dtype.size()).saturating_add(dx_bytes),
            fixed: self.steps.buffer_bytes() + CHUNK_BUFFERS * BUFFER_ALIGNMENT + STEP_SCRATCH,
            accumulator: rounded.map_or(0, |dweight| dweight.len().saturating_mul(F32.size())),
        }
    }

    fn budget(&self) -> usize {
        match self.p.integer(SCRATCH_BUDGET) {
            0 => self.needs().default_budget(),
            bytes => bytes.try_into().unwrap_or(usize::MAX),
        }
    }

    /// The chunks. No rows still make one, which writes the loss and the parameters' gradients.
    fn multiply(&mut self, chunking: Chunking, workspace: i64) -> Result<()> {
        let product = |a, b, c, adds| product(a, b, c, adds).integer(gemm::SCRATCH_LIMIT, workspace);
        let (p, most, stride) = (self.p, chunking.rows.min(self.rows()), self.logits_stride());
        let (weight, ranges) = (Place::of(p, WEIGHT).expect("required"), self.class_ranges());
        let logits =
            self.steps.buffer(self.dtype, &[most, stride])?.seen_as(&[most, self.classes], &[stride, 1])?;
        let gathered =
            self.steps.buffer(self.dtype, &[self.compaction.map_or(0, |_| most), self.hidden()])?;
        let ones = self.steps.buffer(self.dtype, &[self.dbias.map_or(0, |_| most), 1])?;
        if self.dbias.is_some() {
            self.steps.push(Step::new(&fill::OP).tensor(fill::DST, ones).one_if(fill::VALUE, true));
        }
        let accumulator =
            chunking.uses_accumulator.then(|| self.steps.buffer(F32, weight.layout().shape())).transpose()?;
        let dx_sum = self.sums_dx().then(|| self.steps.buffer(F32, &[most, self.hidden()])).transpose()?;
        let sums = [accumulator.zip(Place::of(p, DWEIGHT)), self.dbias.zip(Place::of(p, DBIAS))];
        if p.has(ACCUMULATE) {
            sums.into_iter().flatten().for_each(|(sum, result)| self.steps.push(copy(result, sum)));
        }
        let has_gradient = [DX, DWEIGHT, DBIAS].into_iter().any(|slot| p.has(slot));
        let unit = Some(self.scalars.rows(2, 1)?).filter(|_| has_gradient && self.dtype == F16);

        for (index, start) in (0..self.rows().max(1)).step_by(chunking.rows).enumerate() {
            let len = most.min(self.rows() - start);
            let (logits, adds) = (logits.rows(0, len)?, index > 0 || p.has(ACCUMULATE));
            let x =
                if self.compaction.is_some() { gathered.rows(0, len)? } else { self.x.rows(start, len)? };
            if let Some(compaction) = self.compaction {
                self.steps.push(gather(self.x, compaction.rows.rows(start, len)?, x)?);
            }
            if let Some(bias) = Place::of(p, BIAS) {
                self.steps.push(copy(bias.seen_as(&[len, self.classes], &[0, 1])?, logits));
            }
            let columns = |first, count| logits.transposed()?.rows(first, count)?.transposed();
            for &(first, count) in &ranges {
                let weight = weight.rows(first, count)?.transposed()?;
                self.steps.push(product(x, weight, columns(first, count)?, p.has(BIAS)));
            }
            let logits_slot = if has_gradient { ce::LOGITS_IN_PLACE } else { ce::LOGITS };
            self.steps.push(
                self.loss(index, start, len)?.tensor(logits_slot, logits).tensor(ce::GRADIENT_UNIT, unit),
            );

            let dx = self.tokens.dx.map(|dx| dx.rows(start, len)).transpose()?;
            let dx_sum = dx_sum.map(|sum| sum.rows(0, len)).transpose()?;
            let mut gradient =
                |a, b, c, adds| self.steps.push(product(a, b, c, adds).tensor(gemm::DEVICE_ALPHA, unit));
            for (part, &(first, count)) in ranges.iter().enumerate() {
                let g = columns(first, count)?;
                if let Some(dx) = dx_sum.or(dx) {
                    gradient(g, weight.rows(first, count)?, dx, part > 0);
                }
                if let Some(dweight) = accumulator.or(Place::of(p, DWEIGHT)) {
                    gradient(g.transposed()?, x, dweight.rows(first, count)?, adds);
                }
                if let Some(dbias) = self.dbias {
                    gradient(g.transposed()?, ones.rows(0, len)?, as_table(dbias.rows(first, count)?)?, adds);
                }
            }
            dx_sum.zip(dx).into_iter().for_each(|(sum, dx)| self.steps.push(copy(sum, dx)));
        }
        sums.into_iter().flatten().for_each(|(sum, result)| self.steps.push(copy(sum, result)));
        Ok(())
    }

    /// The cross-entropy of chunk number `index`, apart from its logits.
    fn loss(&self, index: usize, start: usize, len: usize) -> Result<Step> {
        let part = |place: Option<Place>| place.map(|place| place.rows(start, len)).transpose();
        let options = [
            ce::CLASS_WEIGHT,
            ce::DIVISOR,
            ce::REDUCTION,
            ce::IGNORE_INDEX,
            ce::LABEL_SMOOTHING,
            ce::Z_LOSS,
            ce::SOFTCAP,
            ce::LOGIT_SCALE,
            ce::GRAD_SCALE,
        ];
        let step = (Step::new(&ce::OP).passing_on(self.p, &options))
            .tensor(ce::LABELS, self.tokens.labels.rows(start, len)?)
            .tensor(ce::BATCH_LABELS, self.given.labels);
        if self.tokens.loss.is_some() {
            return Ok(step
                .tensor(ce::LOSS, part(self.tokens.loss)?)
                .tensor(ce::DLOSS, part(self.tokens.dloss)?));
        }
        let (earlier, running) = (self.scalars.rows(1 - index % 2, 1)?, self.scalars.rows(index % 2, 1)?);
        let step =
            step.passing_on(self.p, &[ce::DLOSS]).tensor(ce::EARLIER_LOSS, (index > 0).then_some(earlier));
        Ok(if start + len == self.rows() {
            step.passing_on(self.p, &[ce::LOSS])
        } else {
            step.tensor(ce::LOSS, running)
        })
    }

    /// Spreads compacted results back over the batch.
    fn finish(mut self) -> Result<Sequence> {
        if let Some(Compaction { places, .. }) = self.compaction {
            for (kept, whole) in [self.tokens.loss.zip(self.given.loss), self.tokens.dx.zip(self.given.dx)]
                .into_iter()
                .flatten()
            {
                self.steps.push(gather(kept, places, whole)?);
            }
        }
        Ok(self.steps)
    }
}
