//! The two passes of the head that scores tokens: a [`Head`] with one formula for each chunk.

use super::head::{Gradient, Head};
use super::tempered::Tempered;
use super::{Program, Variable};
use crate::DType::F32;
use crate::backend::Slot;
use crate::ops::divergence::{Kept, weighted};
use crate::ops::{CrossEntropy, cross_entropy, families, linear_log_probs, linear_log_probs_backward};
use crate::{Result, op};

/// What the two passes compute from some logits. The slots mean what their namesakes there do.
#[op("token_scores", formula)]
struct TokenScores {
    #[slot(rows)]
    logits: Input,
    #[slot(labels(logits))]
    labels: Input,
    #[slot(per_row(logits))]
    log_probs: Option<Output>,
    #[slot(per_row(logits))]
    entropy: Option<Output>,
    #[slot(per_row(logits))]
    top_token: Option<Output>,
    #[slot(per_row(logits))]
    mean_logit: Option<Output>,
    #[slot(per_row(logits))]
    log_collision: Option<Output>,
    #[slot(per_row(logits))]
    dlog_probs: Option<Input>,
    #[slot(per_row(logits))]
    dentropy: Option<Input>,
    #[slot(like(logits))]
    dlogits: Option<Output>,
    #[slot(default(-100))]
    ignore_index: i64,
    #[slot(default(1.0, Positive))]
    logit_scale: f64,
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    #[slot(default(1.0, Positive))]
    temperature: f64,
    is_capped: bool,
}

fn formula(op: Terms<'_>) {
    let p = Tempered::new(op.logits, op.logit_scale, op.is_capped.then_some(op.softcap), op.temperature);
    let (kept, is_label) = (Kept::new(op.logits, Some(op.labels), op.ignore_index), op.labels.one_hot());
    let is_class = is_label.select(1.0, 0.0).row_sum().greater(0.0);
    // As the label's probability nears 1, only the other classes' share still holds its distance from 1.
    let (own, others) = (is_label.select(p.shifted, 0.0).row_sum(), is_label.select(0.0, p.shares).row_sum());
    let log_prob = others.less(own.exp()).select(-(others / own.exp()).ln_1p(), own - p.total.ln());
    op.log_probs.set(kept.only(is_class.select(log_prob, f64::NAN)));
    op.entropy.set(kept.only(p.entropy()));
    op.mean_logit.set(kept.only(p.z.row_mean()));
    op.log_collision.set(kept.only((p.shares.square().row_sum() / p.total.square()).ln()));
    // Counted from the end, the first is the greatest. A NaN counts as the top.
    let is_top = op.logits.equals(op.logits.row_max()) | op.logits.is_nan();
    let from_end = is_top.select(op.logits.width() - op.logits.column(), 0.0).row_max();
    op.top_token.set(op.labels.equals(op.ignore_index).select(-1.0, op.logits.width() - from_end));

    let Some(dlog_probs) = op.dlog_probs else { return };
    let dz = dlog_probs * is_label.select(others / p.total, -p.probabilities());
    let dz = op
        .dentropy
        .map_or(dz, |dentropy| dz - dentropy * weighted(p.probabilities(), p.shifted - p.center()));
    op.dlogits.set(kept.only(is_class.select(dz * p.slope, 0.0)));
}

pub(crate) fn forward(steps: &mut Program<'_>) -> Result<()> {
    use linear_log_probs as op;
    Head::record(steps, |mut head| {
        let outputs = [
            (LOG_PROBS, head.output(op::LOG_PROBS, 0.0)?),
            (ENTROPY, head.output(op::ENTROPY, 0.0)?),
            (TOP_TOKEN, head.output(op::TOP_TOKEN, -1.0)?),
            (MEAN_LOGIT, head.output(op::MEAN_LOGIT, 0.0)?),
            (LOG_COLLISION, head.output(op::LOG_COLLISION, 0.0)?),
        ];
        score(head, &outputs)
    })
}

pub(crate) fn backward(steps: &mut Program<'_>) -> Result<()> {
    use linear_log_probs_backward as op;
    Head::record(steps, |mut head| {
        let inputs = [(DLOG_PROBS, head.input(op::DLOG_PROBS)?), (DENTROPY, head.input(op::DENTROPY)?)];
        score(head, &inputs)
    })
}

/// `per_token` has the formula's slots with a value for each row.
fn score(head: Head<'_, '_>, per_token: &[(Slot, Option<Variable>)]) -> Result<()> {
    let (p, labels) = (head.steps.problem(), head.labels.expect("those are required"));
    let &families::Head { x, weight, ignore_index, logit_scale, softcap, temperature, .. } =
        families::Head::of(p.op());
    let options = [
        (IGNORE_INDEX, ignore_index),
        (LOGIT_SCALE, logit_scale),
        (SOFTCAP, softcap),
        (TEMPERATURE, temperature),
    ];

    // A formula reports no fault, so a cross-entropy of no rows looks over the labels.
    let no_logits =
        head.steps.temporary("no_logits", p.layout(x).dtype(), &[0, p.layout(weight).shape()[0]])?;
    let no_loss = head.steps.temporary("no_loss", F32, &[])?;
    (head.steps.step(CrossEntropy::new(no_logits, labels.narrow(0, 0, 0)?, no_loss)))
        .set(cross_entropy::BATCH_LABELS, head.batch_labels)
        .pass(cross_entropy::IGNORE_INDEX, ignore_index);

    head.run(Gradient::Apart, |steps, chunk| {
        let call = TokenScores::new(chunk.logits, chunk.part(labels)?).is_capped(p.has(softcap));
        let mut step = steps.step(call).set(DLOGITS, chunk.dlogits).pass_all(options);
        for &(slot, tensor) in per_token {
            step = step.set(slot, chunk.optional(tensor)?);
        }
        Ok(())
    })
}
