//! Linear cross-entropy: a [`Head`] with a cross-entropy for each chunk.

use super::Program;
use super::head::{Gradient, Head};
use crate::DType::{F16, F32};
use crate::Result;
use crate::backend::Slot;
use crate::ops::linear_cross_entropy::*;
use crate::ops::{CrossEntropy, Reduction, cross_entropy as ce};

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
    let (p, [whole_loss]) = (steps.problem(), steps.tensors([LOSS])?);
    p.require_contiguous(&[LOSS, DLOSS])?;
    Head::record(steps, |mut head| {
        let (labels, batch_labels) = (head.labels.expect("those are required"), head.batch_labels);
        let (losses, dloss) = match Arguments(p).reduction() {
            Reduction::None => (head.output(LOSS, 0.0)?, head.input(DLOSS)?),
            _ => (None, head.steps.optional(DLOSS)?),
        };
        // Two running sums of the loss, used in turn, and the unit of an f16 gradient.
        let scalars = head.steps.temporary("scalars", F32, &[3])?;
        let unit = Some(scalars.narrow(0, 2, 1)?).filter(|_| head.has_gradient() && p.dtype(X) == Some(F16));
        head.run(Gradient::InPlace { unit }, |steps, chunk| {
            let sum = |turn| scalars.narrow(0, turn % 2, 1);
            let (loss, dloss, earlier) = match losses {
                Some(losses) => (chunk.part(losses)?, chunk.optional(dloss)?, None),
                None => {
                    let loss = if chunk.is_last { whole_loss } else { sum(chunk.index)? };
                    (loss, dloss, chunk.index.checked_sub(1).map(sum).transpose()?)
                }
            };
            let new = if chunk.dlogits.is_some() { CrossEntropy::in_place } else { CrossEntropy::new };
            (steps.step(new(chunk.logits, chunk.part(labels)?, loss)).pass_all(LOSS_OPTIONS))
                .set(ce::DLOSS, dloss)
                .set(ce::BATCH_LABELS, batch_labels)
                .set(ce::EARLIER_LOSS, earlier)
                .set(ce::GRADIENT_UNIT, unit);
            Ok(())
        })
    })
}
