//! Cross-entropy and its gradient.
//!
//! A task takes whole rows and makes three passes over each: for the greatest logit, for the sum of the
//! exponentials, and for the gradient. Only the first reads memory, which the second asked for a row earlier. Where it
//! can, the gradient holds the exponentials between the last two passes, so that they are worked out once.
//!
//! The label's class is left out of the sum, so that the loss and `P[y] − 1` keep their accuracy as `P[y]` nears 1.

mod narrow;

use std::ops::Range;

use kernary_core::ops::Reduction;
use kernary_core::ops::cross_entropy::*;
use kernary_core::{Fault, FaultKind, Result};

use super::{CpuKernel, dense, index_below};
use crate::blocks::{Buffer, ONES, Reader, Writer, blocks, lead, pieces, sum_blocks};
use crate::operands::{Indices, Matrix, Operands, Tile};
use crate::panels::NARROW;
use crate::parallel::{self, or_none};
use crate::prefetch::Ahead;
use crate::simd::math::{exp, tanh};
use crate::simd::{self, Isa, Vector, specialized, vectorized};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "cross_entropy/rows",
    op: &OP,
    last_slot: GRADIENT_UNIT,
    accept: |p| {
        dense(p, &[LOGITS, LOGITS_IN_PLACE, DLOGITS], &[LABELS, LOSS, CLASS_WEIGHT, DLOSS, BATCH_LABELS])
    },
    run,
};

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (mut objective, fault) = Objective::new(isa, operands);
    if let [unit] = operands.slice_mut(GRADIENT_UNIT) {
        *unit = objective.gradient_unit();
        objective.grad_scale /= f64::from(*unit);
    }
    let (rows, classes) = (objective.rows, objective.classes);
    let height = parallel::part_len(rows, parallel::rows_per_task(classes));
    let (logits, loss) = (operands.optional(LOGITS), operands.slice_mut::<f32>(LOSS));
    let gradient = operands.optional_mut(DLOGITS).or_else(|| operands.optional_mut(LOGITS_IN_PLACE));
    let per_row = objective.reduction == Reduction::None;

    let tasks = pieces(0..rows, height)
        .zip(or_none(gradient.map(|gradient| gradient.bands(height))))
        .zip(or_none(per_row.then(|| loss.chunks_mut(height))));
    let [total] =
        parallel::sum((rows * classes.max(8)).saturating_mul(4), tasks, |((rows, gradient), mut losses)| {
            let (first, mut total) = (rows.start, 0.0);
            let report = |row: usize, loss: f64| {
                total += loss;
                if let Some(losses) = &mut losses {
                    losses[row - first] = loss as f32;
                }
            };
            match classes {
                1..NARROW => narrow::band(&objective, rows, logits, gradient, report),
                _ => objective.band(rows, logits, gradient, report),
            }
            [total]
        });
    if !per_row {
        loss[0] = (total + operands.single(EARLIER_LOSS).unwrap_or(0.0)) as f32;
    }
    fault.map_or(Ok(()), |fault| Err(fault.into()))
}

/// Everything that the rows share.
struct Objective<'a> {
    isa: Isa,
    rows: usize,
    classes: usize,
    /// How many rows ahead to ask for memory.
    lead: usize,
    labels: Indices<'a>,
    ignore_index: i64,
    class_weight: Option<Matrix<'a>>,
    dloss: &'a [f32],
    reduction: Reduction,
    squash: Squash,
    logit_scale: f64,
    grad_scale: f64,
    /// What the reduction multiplies a row's loss by.
    loss_share: f64,
    /// `1 − α`, over the mean's divisor.
    label_share: f64,
    /// `α / V`, over the mean's divisor.
    smoothing_share: f64,
    /// The sum of the class weights, if there is smoothing.
    all_weights: f64,
    /// `z_loss`, over the mean's divisor.
    z_share: f64,
}

/// How a logit `x` becomes `z = unit · t`, where `t` is `x` itself or `tanh(cap_slope · x)`.
///
/// Differences are taken between values of `t`, before `unit` can round them.
#[derive(Clone, Copy)]
struct Squash {
    unit: f32,
    cap_slope: Option<f32>,
}

impl Squash {
    /// `t`, and the slope of the cap there.
    #[inline(always)]
    fn apply<V: Vector>(self, x: V) -> (V, V) {
        match self.cap_slope {
            Some(cap_slope) => tanh(x * V::splat(cap_slope)),
            None => (x, V::splat(1.0)),
        }
    }
}

/// One task's views of the tensors. With no `logits`, they are in `gradient`.
struct Task<'a> {
    input: Option<Matrix<'a>>,
    logits: Option<Reader<'a>>,
    gradient: Option<Writer<'a>>,
    weights: Reader<'a>,
    spare: Buffer,
}

impl Task<'_> {
    /// Where a row of logits goes on from `col`.
    #[inline]
    fn ahead(&self, row: usize, col: usize) -> Ahead {
        match (self.input, &self.gradient) {
            (Some(logits), _) => logits.ahead(row, col),
            (None, in_place) => in_place.as_ref().expect("logits in one slot or the other").ahead(row, col),
        }
    }

    /// A block of logits, and the weights of their classes.
    fn get(&mut self, row: usize, cols: Range<usize>) -> [&[f32]; 2] {
        let logits = match (&mut self.logits, &mut self.gradient) {
            (Some(logits), _) => logits.get(row, cols.clone()),
            (None, in_place) => {
                &*in_place.as_mut().expect("logits in one slot or the other").get(row, cols.clone())
            }
        };
        [logits, self.weights.get(0, cols)]
    }

    /// As [`get`](Self::get), and a block for their exponentials: that of the gradient, if `keep`.
    fn with_room(&mut self, row: usize, cols: Range<usize>, keep: bool) -> ([&[f32]; 2], &mut [f32]) {
        let (logits, gradient) = match (&mut self.logits, &mut self.gradient) {
            (Some(logits), gradient) => (logits.get(row, cols.clone()), gradient.as_mut().filter(|_| keep)),
            (None, in_place) => {
                (&*in_place.as_mut().expect("logits in one slot or the other").get(row, cols.clone()), None)
            }
        };
        let room = match gradient {
            Some(gradient) => gradient.get(row, cols.clone()),
            None => self.spare.first(cols.len()),
        };
        ([logits, self.weights.get(0, cols)], room)
    }

    /// Has `fill` turn what [`get`](Self::get) gives into a block of the gradient, if one is wanted.
    fn put(&mut self, row: usize, cols: Range<usize>, fill: impl FnOnce([&[f32]; 2], &mut [f32])) {
        let Some(gradient) = &mut self.gradient else { return };
        let logits = match &mut self.logits {
            Some(logits) => logits.get(row, cols.clone()),
            None => {
                let copy = self.spare.first(cols.len());
                copy.copy_from_slice(gradient.get(row, cols.clone()));
                copy
            }
        };
        let weights = self.weights.get(0, cols.clone());
        gradient.put(row, cols, |gradient| fill([logits, weights], gradient));
    }
}

impl<'a> Objective<'a> {
    /// Reads the options, and the labels for the mean's divisors and the first that is out of range.
    fn new(isa: Isa, operands: &Operands<'a>) -> (Self, Option<Fault>) {
        let p = operands.problem;
        let logits = p.layout(if p.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE });
        let (rows, classes) = (p.layout(LABELS).len(), logits.shape().last().copied().unwrap_or(0));
        let (labels, ignore_index) = (operands.indices(LABELS), p.integer(IGNORE_INDEX));
        let class_weight = operands.optional(CLASS_WEIGHT);
        let mut weights = Reader::or(isa, class_weight, &ONES);

        let (mut kept, mut kept_weight, mut fault) = (0.0, 0.0, None);
        let batch = operands.indices(if p.has(BATCH_LABELS) { BATCH_LABELS } else { LABELS });
        for (row, label) in batch.iter().enumerate().filter(|(_, label)| *label != ignore_index) {
            match index_below(classes, label) {
                Some(class) => {
                    let weight = if class_weight.is_some() { weights.at(0, class) } else { 1.0 };
                    (kept, kept_weight) = (kept + 1.0, kept_weight + f64::from(weight));
                }
                None => {
                    _ = fault.get_or_insert(Fault::new(FaultKind::Label, row as u64, label, classes as i64))
                }
            }
        }

        if let Some(divisor) = operands.single(DIVISOR) {
            (kept, kept_weight) = (divisor, divisor);
        }

        let reduction = Reduction::of(p, REDUCTION);
        let reduce = |factor: f64, divisor: f64| match reduction {
            Reduction::Mean if divisor == 0.0 => 0.0,
            Reduction::Mean => factor / divisor,
            _ => factor,
        };
        let [smoothing, softcap, logit_scale] =
            [LABEL_SMOOTHING, SOFTCAP, LOGIT_SCALE].map(|slot| operands.scalar(slot));
        let smoothed = if smoothing > 0.0 && rows > 0 { 0..classes } else { 0..0 };
        let squash = match (softcap as f32).is_finite() {
            true => Squash { unit: softcap as f32, cap_slope: Some((logit_scale / softcap) as f32) },
            false => Squash { unit: logit_scale as f32, cap_slope: None },
        };
        let objective = Self {
            isa,
            rows,
            classes,
            lead: lead(classes),
            labels,
            ignore_index,
            class_weight,
            dloss: operands.slice(DLOSS),
            reduction,
            squash,
            logit_scale,
            grad_scale: operands.scalar(GRAD_SCALE),
            loss_share: reduce(1.0, kept_weight),
            label_share: reduce(1.0 - smoothing, kept_weight),
            smoothing_share: reduce(smoothing / classes as f64, kept_weight),
            all_weights: sum_blocks(smoothed, |cols| simd::sum(isa, weights.get(0, cols)))[0],
            z_share: reduce(operands.scalar(Z_LOSS), kept),
        };
        (objective, fault)
    }

    /// The class of a row, unless its label is ignored or out of range.
    #[inline]
    fn class(&self, row: usize) -> Option<usize> {
        let label = self.labels.get(row);
        index_below(self.classes, label).filter(|_| label != self.ignore_index)
    }

    #[inline]
    fn dloss(&self, row: usize) -> f64 {
        let dloss = self.dloss.get(if self.reduction == Reduction::None { row } else { 0 });
        dloss.map_or(1.0, |&dloss| dloss.into())
    }

    /// The value of [`GRADIENT_UNIT`].
    fn gradient_unit(&self) -> f32 {
        let kept = (0..self.rows).filter(|&row| self.class(row).is_some());
        let dloss = kept.map(|row| self.dloss(row).abs()).fold(0.0, f64::max);
        let weight = self.class_weight.map_or(1.0, |weights| {
            let mut weights = Reader::new(self.isa, weights);
            blocks(0..self.classes)
                .fold(0.0, |most, cols| weights.get(0, cols).iter().map(|w| w.abs()).fold(most, f32::max))
        });
        let bound = self.loss_share.abs() * f64::from(weight) + 64.0 * self.z_share.abs();
        let unit = (self.grad_scale.abs() * self.logit_scale * dloss * bound / 1024.0) as f32;
        if unit.is_normal() { unit } else { 1.0 }
    }

    /// One task. Passes each row's share of the loss to `report`, in order.
    fn band(
        &self,
        rows: Range<usize>,
        logits: Option<Matrix<'_>>,
        gradient: Option<Tile<'_>>,
        mut report: impl FnMut(usize, f64),
    ) {
        let mut task = Task {
            input: logits,
            logits: logits.map(|logits| Reader::new(self.isa, logits)),
            gradient: gradient.map(|gradient| Writer::new(self.isa, gradient)),
            weights: Reader::or(self.isa, self.class_weight, &ONES),
            spare: Buffer::default(),
        };
        rows.for_each(|row| report(row, self.row(&mut task, row)));
    }

    /// Writes a row's gradient and returns its share of the loss.
    fn row(&self, task: &mut Task<'_>, row: usize) -> f64 {
        if let Some(class) = self.class(row) {
            return self.kept_row(task, row, class);
        }
        if let Some(gradient) = &mut task.gradient {
            blocks(0..self.classes).for_each(|cols| gradient.put(row, cols, |values| values.fill(0.0)));
        }
        self.dropped_loss(row)
    }

    /// The loss of a row that has no class.
    fn dropped_loss(&self, row: usize) -> f64 {
        if self.labels.get(row) == self.ignore_index { 0.0 } else { f64::NAN }
    }

    fn kept_row(&self, task: &mut Task<'_>, row: usize, label: usize) -> f64 {
        let Self { isa, classes, squash, smoothing_share, all_weights, z_share, .. } = *self;
        let [logit, weight] = task.get(row, label..label + 1).map(|values| values[0]);
        let greatest =
            blocks(0..classes).map(|cols| simd::max(isa, task.get(row, cols)[0])).fold(logit, f32::max);
        let [(peak, _), (at_label, label_slope)] = [greatest, logit].map(|x| squash_one(isa, squash, x));
        let keep = squash.cap_slope.is_none()
            && task.logits.is_some()
            && task.gradient.as_ref().is_some_and(Writer::is_direct);
        let [others, others_depth] = sum_blocks(0..classes, |cols| {
            let ahead = task.ahead(row + self.lead, cols.start);
            let ([logits, weights], room) = task.with_room(row, cols.clone(), keep);
            let mut sums = |part: Range<usize>| {
                let given = [&logits[part.clone()], &weights[part.clone()]];
                exponentials(isa, squash, peak, ahead, given, &mut room[part])
            };
            if !cols.contains(&label) {
                return sums(0..cols.len());
            }
            let [before, after] = [sums(0..label - cols.start), sums(label - cols.start + 1..cols.len())];
            [before[0] + after[0], before[1] + after[1]]
        });

        let (unit, weight) = (f64::from(squash.unit), f64::from(weight));
        let label_depth = unit * (f64::from(peak) - f64::from(at_label));
        let own = (-label_depth).exp();
        let (sum, label_share) = (own + others, self.label_share * weight);
        let log_sum = if label_depth == 0.0 { others.ln_1p() } else { sum.ln() };
        let log_sum_exp = unit * f64::from(peak) + log_sum;
        // A term that is switched off stays 0 even where masking makes its factor infinite.
        let term = |share: f64, value: f64| if share == 0.0 { 0.0 } else { share * value };
        let loss = term(label_share, log_sum + label_depth)
            + term(smoothing_share, all_weights * log_sum + unit * others_depth + term(weight, label_depth))
            + term(z_share, log_sum_exp * log_sum_exp);

        if task.gradient.is_some() {
            let scale = self.grad_scale * self.logit_scale * self.dloss(row);
            let soft_share = smoothing_share * all_weights + term(z_share, 2.0 * log_sum_exp);
            let factors =
                [(label_share + soft_share) / sum, -smoothing_share].map(|factor| (scale * factor) as f32);
            let label_gradient = (soft_share * own - label_share * others) / sum - smoothing_share * weight;
            for cols in blocks(0..classes) {
                task.put(row, cols.clone(), |given, gradient| {
                    match keep {
                        true => differentiate_kept(isa, factors, given[1], gradient),
                        false => differentiate(isa, squash, peak, factors, given, gradient),
                    }
                    if cols.contains(&label) {
                        gradient[label - cols.start] =
                            (scale * label_gradient * f64::from(label_slope)) as f32;
                    }
                });
            }
        }
        loss
    }
}

vectorized! {
    /// [`Squash::apply`] for one logit, with the same rounding as in a block.
    fn squash_one(squash: Squash, x: f32) -> (f32, f32) {
        let (t, slope) = squash.apply(V::splat(x));
        (t.to_array()[0], slope.to_array()[0])
    }

    /// Sets each of `powers` to `exp(z − greatest z)`. Gives their sum, and that of `weight · (peak − t)`.
    fn exponentials(squash: Squash, peak: f32, ahead: Ahead, given: [&[f32]; 2], powers: &mut [f32]) -> [f32; 2] {
        specialized!(squash.cap_slope.is_some(), V::each_fetching([ahead], given, [powers], |[x, weight], [power]| {
            let depth = V::splat(peak) - squash.apply(x).0;
            *power = exp(depth * V::splat(-squash.unit));
            [*power, weight * depth]
        }))
    }

    /// As [`differentiate`] with no cap, when `gradient` holds the exponentials.
    fn differentiate_kept(factors: [f32; 2], weights: &[f32], gradient: &mut [f32]) {
        V::each([weights], [gradient], |[weight], [gradient]| {
            *gradient = gradient.mul_add(V::splat(factors[0]), weight * V::splat(factors[1]));
        });
    }

    /// The gradient away from the label: `factors` multiply each class's exponential and weight.
    fn differentiate(squash: Squash, peak: f32, factors: [f32; 2], given: [&[f32]; 2], gradient: &mut [f32]) {
        specialized!(squash.cap_slope.is_some(), V::each(given, [gradient], |[x, weight], [gradient]| {
            let (t, slope) = squash.apply(x);
            let exponential = exp((t - V::splat(peak)) * V::splat(squash.unit));
            *gradient = slope * exponential.mul_add(V::splat(factors[0]), weight * V::splat(factors[1]));
        }));
    }
}
