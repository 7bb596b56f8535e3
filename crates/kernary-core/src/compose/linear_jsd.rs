//! The linear JSD: a [`Head`] with a teacher, and one formula for each chunk.

use super::Program;
use super::head::{Gradient, Head};
use super::tempered::Tempered;
use crate::ops::divergence::{Kept, jensen_shannon};
use crate::ops::linear_jsd as outer;
use crate::{Result, op};

/// What the linear JSD computes from some logits. The slots mean what their namesakes there do.
#[op("jsd_of_logits", formula)]
struct JsdOfLogits {
    #[slot(rows)]
    logits: Input,
    #[slot(floats, shape(All(logits)))]
    teacher_logits: Input,
    #[slot(labels(logits))]
    labels: Option<Input>,
    #[slot(per_row(logits))]
    loss: Option<Output>,
    #[slot(per_row(logits))]
    entropy: Option<Output>,
    #[slot(per_row(logits))]
    dloss: Option<Input>,
    #[slot(like(logits))]
    dlogits: Option<Output>,
    #[slot(default(-100))]
    ignore_index: i64,
    #[slot(default(0.5, Fraction))]
    beta: f64,
    #[slot(default(1.0, Positive))]
    temperature: f64,
    #[slot(default(1.0, Positive))]
    logit_scale: f64,
    #[slot(default(1.0, Positive))]
    teacher_logit_scale: f64,
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    #[slot(default(f64::INFINITY, Limit))]
    teacher_softcap: f64,
    is_capped: bool,
    is_teacher_capped: bool,
}

fn formula(op: Terms<'_>) {
    let student =
        Tempered::new(op.logits, op.logit_scale, op.is_capped.then_some(op.softcap), op.temperature);
    let cap = op.is_teacher_capped.then_some(op.teacher_softcap);
    let teacher = Tempered::new(op.teacher_logits, op.teacher_logit_scale, cap, op.temperature);
    let [losses, slopes] = jensen_shannon(student.log_probabilities(), teacher.log_probabilities(), op.beta);
    let kept = Kept::new(op.logits, op.labels, op.ignore_index);
    op.loss.set(kept.only(losses.row_sum()));
    op.entropy.set(kept.only(student.entropy()));
    let dlogits = (slopes - student.probabilities() * slopes.row_sum()) * student.slope;
    op.dlogits.set(kept.only(op.dloss.map_or(dlogits, |dloss| dlogits * dloss)));
}

pub(crate) fn program(steps: &mut Program<'_>) -> Result<()> {
    let p = steps.problem();
    let options = [
        (IGNORE_INDEX, outer::IGNORE_INDEX),
        (BETA, outer::BETA),
        (TEMPERATURE, outer::TEMPERATURE),
        (LOGIT_SCALE, outer::LOGIT_SCALE),
        (TEACHER_LOGIT_SCALE, outer::TEACHER_LOGIT_SCALE),
        (SOFTCAP, outer::SOFTCAP),
        (TEACHER_SOFTCAP, outer::TEACHER_SOFTCAP),
    ];
    Head::record(steps, |mut head| {
        let (loss, entropy) = (head.output(outer::LOSS, 0.0)?, head.output(outer::ENTROPY, 0.0)?);
        let (labels, dloss) = (head.labels, head.input(outer::DLOSS)?);
        head.run(Gradient::Apart, |steps, chunk| {
            let call = JsdOfLogits::new(chunk.logits, chunk.teacher_logits.expect("a teacher is required"));
            let call = call.is_capped(p.has(outer::SOFTCAP)).is_teacher_capped(p.has(outer::TEACHER_SOFTCAP));
            (steps.step(call).pass_all(options).set(DLOGITS, chunk.dlogits))
                .set(LABELS, chunk.optional(labels)?)
                .set(LOSS, chunk.optional(loss)?)
                .set(ENTROPY, chunk.optional(entropy)?)
                .set(DLOSS, chunk.optional(dloss)?);
            Ok(())
        })
    })
}
