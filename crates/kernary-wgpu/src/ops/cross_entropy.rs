//! Cross-entropy: check and count the labels, then each row's loss and gradient, then the sum of the losses.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::formula::lowering;
use kernary_core::ops::cross_entropy::*;

use super::softmax;
use super::sums::Total;
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::{row_runs, runs};
use crate::wgsl;

const SLOTS: &[Slot] = OP.slots_through(GRADIENT_UNIT);

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("cross_entropy/team", &OP, SLOTS, choose)]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let logits = Matrix::of(p, if p.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE })?;
    let dlogits = Matrix::optional(p, DLOGITS)?.or(Matrix::optional(p, LOGITS_IN_PLACE)?);
    let (labels, loss, dloss) =
        (Matrix::column(p, LABELS)?, Matrix::column(p, LOSS)?, Matrix::column(p, DLOSS)?);
    let (class_weight, reduction) = (Matrix::optional(p, CLASS_WEIGHT)?, Reduction::of(p, REDUCTION));
    let factors = recipe.scratch(1, 7);
    let summed = (reduction != Reduction::None).then(|| recipe.scratch(logits.rows, 1));
    let with_labels = |dispatch: Dispatch, labels, dloss| {
        (dispatch.elements("labels", labels).elements("dloss", dloss).elements("factors", factors))
            .param("ignore_index", Param::Wide(p.integer(IGNORE_INDEX)))
            .count("classes", logits.width)
            .scalar(Z_LOSS)
    };

    let batch_labels = Matrix::column(p, BATCH_LABELS)?.or(labels);
    let lists = [batch_labels.map(|labels| labels.rows), class_weight.map(|weights| weights.width)];
    let longest = lists.into_iter().flatten().fold(logits.rows, usize::max);
    // The kernel has a loop for each of three lists.
    for run in runs(0..longest, recipe.capabilities.loop_limit(0) * THREADS / 2) {
        let count = Dispatch::in_teams(&wgsl::ops::CROSS_ENTROPY_COUNT, 1, THREADS);
        recipe.push(
            with_labels(count.run(&run), labels, dloss)
                .may_fault()
                .flag("IS_MEAN", reduction == Reduction::Mean)
                .elements("batch_labels", batch_labels)
                .elements("class_weight", class_weight)
                .elements("divisor", Matrix::column(p, DIVISOR)?)
                .elements("gradient_unit", Matrix::column(p, GRADIENT_UNIT)?)
                .float("gradient_factor", |frame| frame.scalar(GRAD_SCALE) * frame.scalar(LOGIT_SCALE)),
        )?;
    }

    let by_row = [Some(logits), dlogits, labels, summed.or(loss), dloss.filter(|_| summed.is_none())];
    for run in row_runs(&recipe.capabilities, &by_row) {
        let [x, dx, labels, row_losses, own_dloss] = rows_of(by_row, &run);
        let (kernel, stages) = (&wgsl::ops::CROSS_ENTROPY, 2 + usize::from(p.has(LABEL_SMOOTHING)));
        softmax::push_rows(recipe, kernel, [run.len(), logits.width], stages, |rows| {
            with_labels(rows, labels, own_dloss.or(dloss))
                .each_by_stripes(["dx", "x"], [dx, x])
                .quads("class_weight", class_weight)
                .elements("row_losses", row_losses)
                .flag("HAS_SMOOTHING", p.has(LABEL_SMOOTHING))
                .flag("HAS_Z_LOSS", p.has(Z_LOSS))
                .flag("HAS_SOFTCAP", p.has(SOFTCAP))
                .flag("HAS_LOGIT_SCALE", p.has(LOGIT_SCALE))
                .float("smoothing", |frame| frame.scalar(LABEL_SMOOTHING))
                .float("label_share", |frame| 1.0 - frame.scalar(LABEL_SMOOTHING))
                .scalar(SOFTCAP)
                .scalar(LOGIT_SCALE)
        })?;
    }
    let total = Total { earlier: Matrix::column(p, EARLIER_LOSS)?, ..Total::new(lowering::Reduction::Sum) };
    summed.zip(loss).map_or(Ok(()), |(terms, loss)| total.push(recipe, terms.joined(), loss))
}
