//! Cross-entropy. Synapse's own kernel has no ignored rows, weights or smoothing, so it is not used.

use kernary_core::FaultKind;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::Reduction;
use kernary_core::ops::cross_entropy::*;

use super::{OpGraph, countable};
use crate::graph::{Float, Int, Mask, Wide};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 1] {
    let slots = OP.slots_through(GRADIENT_UNIT);
    [OpGraph::new("cross_entropy/elementary", &OP, slots, cross_entropy).only_if(|p| {
        let [logits, _, batch] = operands(p);
        countable(logits, "classes", p.layout(logits).shape().last().copied().unwrap_or(1))?;
        [LABELS, batch].into_iter().try_for_each(|slot| countable(slot, "elements", p.layout(slot).len()))
    })]
}

/// The slots of the logits, their gradient, and the labels of the whole batch.
fn operands(p: &Problem) -> [Slot; 3] {
    let batch = if p.has(BATCH_LABELS) { BATCH_LABELS } else { LABELS };
    if p.has(LOGITS) { [LOGITS, DLOGITS, batch] } else { [LOGITS_IN_PLACE, LOGITS_IN_PLACE, batch] }
}

struct Labels<'g> {
    given: Wide<'g>,
    is_ignored: Mask<'g>,
    is_kept: Mask<'g>,
    /// Safe to index with: 0 in a row that is not kept.
    class: Int<'g>,
    /// That of the class, and 0 in a row that is not kept.
    weight: Float<'g>,
}

impl<'g> Labels<'g> {
    fn read(s: &'g Step<'_>, slot: Slot, classes: usize) -> Self {
        let given = s.integers(slot);
        let is_ignored = given.equals(s.p.integer(IGNORE_INDEX));
        let is_kept = given.is_below(classes) & !is_ignored;
        let class = is_kept.select(given.low, 0);
        let weight = s.vector(CLASS_WEIGHT).map_or(s.constant(1.0), |weights| weights.gather(class));
        Self { given, is_ignored, is_kept, class, weight: is_kept.select(weight, 0.0) }
    }
}

fn cross_entropy(s: &Step<'_>) {
    let [logits, dlogits, batch] = operands(s.p);
    let ([_, classes], reduction) = (s.matrix_shape(logits), Reduction::of(s.p, REDUCTION));
    let (labels, batch) = (Labels::read(s, LABELS, classes), Labels::read(s, batch, classes));
    s.report_value(FaultKind::Label, !(batch.is_kept | batch.is_ignored), batch.given, classes);

    let inverse = |own| match reduction {
        Reduction::Mean => s.constant(1.0).over(s.vector(DIVISOR).unwrap_or(own)),
        _ => s.constant(1.0),
    };
    let count = batch.is_kept.int().total().float();
    let share = inverse(if s.p.has(CLASS_WEIGHT) { batch.weight.total() } else { count });
    let z_loss = if s.p.has(Z_LOSS) { s.scalar(Z_LOSS) * inverse(count) } else { s.constant(0.0) };

    let mut z = s.scaled(s.matrix(logits), LOGIT_SCALE);
    let mut slope = None;
    if s.p.has(SOFTCAP) {
        let cap = s.scalar(SOFTCAP);
        let ratio = z.div_by_large(cap);
        let tanh = ratio.tanh();
        // Under a vast cap the ratio may be flushed, where the cap changes nothing.
        (z, slope) = (ratio.vanishes().select(z, cap * tanh), Some(1.0 - tanh.square()));
    }
    let Distribution { probability, log_probability, log_sum_exp } = Distribution::of(z);

    // The loss is `−Σ target · log_probability`, and its gradient is `pull · probability − target`.
    let is_label = s.range(classes).equals(labels.class.column());
    let weights = s.vector(CLASS_WEIGHT).unwrap_or_else(|| s.filled(1.0, &[classes]));
    let mut hard = labels.weight.column() * share;
    if s.p.has(LABEL_SMOOTHING) {
        hard = hard * s.derived(LABEL_SMOOTHING, |smoothing| 1.0 - smoothing);
    }
    let mut loss = -hard * is_label.select(log_probability, 0.0).sum(&[1]);
    let (mut target, mut pull) = (is_label.select(hard, 0.0), hard);
    if s.p.has(LABEL_SMOOTHING) {
        let soft = s.scalar(LABEL_SMOOTHING) / classes as f32 * share;
        loss = loss - soft * (weights * log_probability).sum(&[1]);
        (target, pull) = (target + soft * weights, pull + soft * weights.total());
    }
    if s.p.has(Z_LOSS) {
        (loss, pull) = (loss + z_loss * log_sum_exp.square(), pull + z_loss * log_sum_exp * 2.0);
    }

    let losses = labels.is_kept.select(loss.flat(), labels.is_ignored.select(0.0, f32::NAN));
    let loss = if reduction == Reduction::None { losses } else { losses.total() };
    s.write(LOSS, s.vector(EARLIER_LOSS).map_or(loss, |earlier| loss + earlier));

    let dloss = s.vector(DLOSS).unwrap_or_else(|| s.constant(1.0));
    let mut upstream = s.scaled(dloss * s.scalar(GRAD_SCALE), LOGIT_SCALE);
    if s.p.has(GRADIENT_UNIT) {
        let steepest = labels.is_kept.select(upstream.abs(), 0.0).max(&[0]).at_least(0.0);
        let reach = share.abs() * weights.abs().max(&[0]).at_least(0.0) + z_loss.abs() * 64.0;
        let unit = steepest * reach / 1024.0;
        let unit = (unit.is_finite() & !unit.less(f32::MIN_POSITIVE)).select(unit, 1.0);
        s.write(GRADIENT_UNIT, unit);
        upstream = upstream / unit;
    }
    let gradient = (pull * probability - target) * upstream.column();
    s.write(dlogits, labels.is_kept.column().select(slope.map_or(gradient, |slope| gradient * slope), 0.0));
}

/// The softmax of each row of a matrix.
struct Distribution<'g> {
    probability: Float<'g>,
    log_probability: Float<'g>,
    log_sum_exp: Float<'g>,
}

impl<'g> Distribution<'g> {
    fn of(x: Float<'g>) -> Self {
        let top = x.max(&[1]);
        let share = (x - top).exp();
        let total = share.sum(&[1]);
        Self {
            probability: share / total,
            log_probability: x - top - total.log(),
            log_sum_exp: top + total.log(),
        }
    }
}
