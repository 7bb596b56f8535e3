//! The Kullback-Leibler and Jensen-Shannon divergences.

use kernary_core::backend::Slot;
use kernary_core::ops::{jsd, kl_div};

use super::{OpGraph, countable};
use crate::graph::Float;
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use kl_div::*;
            let slots = &[X, TARGET, LOSS, DX, DLOSS, REDUCTION, LOG_TARGET, GRAD_SCALE];
            OpGraph::new("kl_div/elementary", &OP, slots, kullback_leibler)
        },
        {
            use jsd::*;
            let slots = &[X, LOG_TARGET, LOSS, DX, DLOSS, LABELS, IGNORE_INDEX, BETA, GRAD_SCALE];
            OpGraph::new("jsd/elementary", &OP, slots, jensen_shannon).only_if(|p| {
                countable(LABELS, "elements", p.optional(LABELS).map_or(0, |labels| labels.len()))
            })
        },
    ]
}

/// `probability · value`, which is 0 where the probability is, whatever the value.
fn weighted<'g>(probability: Float<'g>, value: Float<'g>) -> Float<'g> {
    probability.vanishes().select(0.0, probability * value)
}

/// What the gradient of each element's loss is multiplied by.
fn upstream<'g>(
    s: &'g Step<'_>,
    factor: Float<'g>,
    [grad_scale, dloss]: [Slot; 2],
    shape: &[usize],
) -> Float<'g> {
    let scaled = factor * s.scalar(grad_scale);
    if s.p.has(dloss) { scaled * s.floats(dloss, shape) } else { scaled }
}

fn kullback_leibler(s: &Step<'_>) {
    use kl_div::*;
    let (shape @ [rows, width], target) = (s.matrix_shape(X), s.matrix(TARGET));
    let (t, ln_t) = if s.flag(LOG_TARGET) { (target.exp(), target) } else { (target, target.log()) };
    let losses = weighted(t, ln_t - s.matrix(X));
    let reduction = KlReduction::of(s.p, REDUCTION);
    let count = match reduction {
        KlReduction::BatchMean => rows,
        KlReduction::Mean => rows * width,
        _ => 1,
    };
    let factor = s.constant(1.0 / count.max(1) as f32);
    let loss = if reduction == KlReduction::None { losses } else { losses.total() * factor };
    s.write(LOSS, loss);
    let shape = if reduction == KlReduction::None { shape } else { [1, 1] };
    s.write(DX, t * -upstream(s, factor, [GRAD_SCALE, DLOSS], &shape));
}

fn jensen_shannon(s: &Step<'_>) {
    use jsd::*;
    let (ln_q, ln_p) = (s.matrix(X), s.matrix(LOG_TARGET));
    let (q, p) = (ln_q.exp(), ln_p.exp());
    let (beta, rest) = (s.scalar(BETA), s.derived(BETA, |beta| 1.0 - beta));
    let top = ln_q.at_least(ln_p);
    let ln_m = (beta * (ln_p - top).exp() + rest * (ln_q - top).exp()).log() + top;

    // At either end of `beta` the mixture is one of the two, and the other's divergence from it counts in full.
    let (is_forward, is_reverse) = (beta.equals(0.0), rest.equals(0.0));
    let ln_m = is_forward.select(ln_q, is_reverse.select(ln_p, ln_m));
    let student = is_reverse.select(1.0, rest) * weighted(q, ln_q - ln_m);
    let mut losses = is_forward.select(1.0, beta) * weighted(p, ln_p - ln_m) + student;
    let mut slope = is_forward.select(-p, is_reverse.select(student + q, student));

    let is_kept = s.p.has(LABELS).then(|| !s.integers(LABELS).equals(s.p.integer(IGNORE_INDEX)).column());
    let count =
        is_kept.map_or(s.constant(s.matrix_shape(X)[0] as f32), |is_kept| is_kept.int().total().float());
    let factor = s.constant(1.0).over(count);
    slope = slope * upstream(s, factor, [GRAD_SCALE, DLOSS], &[1]);
    if let Some(is_kept) = is_kept {
        (losses, slope) = (is_kept.select(losses, 0.0), is_kept.select(slope, 0.0));
    }
    s.write(LOSS, losses.total() * factor);
    s.write(DX, slope);
}
