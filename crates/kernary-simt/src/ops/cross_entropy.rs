//! Cross-entropy.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::cross_entropy::*;
use kernary_core::{DType, Refusal};

use super::Matrix;
use super::cluster::Cluster;
use crate::recipe::MAX_BLOCKS;
use crate::{Gpu, Launch, Recipe, Source, fields};

const SLOTS: &[Slot] = OP.slots_through(GRADIENT_UNIT);

/// Scratch starts with the kernel's `Factors`; the rows' losses follow.
const FACTORS_BYTES: usize = 16;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("cross_entropy/on_chip", &OP, SLOTS, |arch, p| {
            if !p.has(DLOGITS) && !p.has(LOGITS_IN_PLACE) {
                return Err(Refusal::no_gain(
                    "gains nothing without a gradient, since the loss takes one pass",
                ));
            }
            recipe(p, Cluster::holding_row(arch, logits(p)?)?)
        }),
        gpu.kernel("cross_entropy/streamed", &OP, SLOTS, |arch, p| {
            recipe(p, Cluster::streamed(arch, logits(p)?.rows.width)?)
        }),
    ]
}

fn logits(p: &Problem) -> Result<Matrix, Refusal> {
    Matrix::of(p, if p.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE })
}

fn recipe(p: &Problem, cluster: Cluster) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[LABELS, LOSS, CLASS_WEIGHT, DLOSS, BATCH_LABELS])?;
    let batch_labels = if p.has(BATCH_LABELS) { BATCH_LABELS } else { LABELS };
    let batch = p.layout(batch_labels);
    let logits = logits(p)?;
    let dlogits = Matrix::optional(p, DLOGITS)?.or(Matrix::optional(p, LOGITS_IN_PLACE)?);
    let (reduction, ignore_index) = (Reduction::of(p, REDUCTION), p.integer(IGNORE_INDEX));
    let is_reduced = reduction != Reduction::None;
    let source = (cluster
        .define(Source::portable("cross_entropy.cu"), !p.has(LABEL_SMOOTHING) && !p.has(SOFTCAP)))
    .dtype("T", logits.dtype)
    .dtype("LABEL_T", p.layout(LABELS).dtype())
    .dtype("BATCH_LABEL_T", batch.dtype())
    .dtype("WEIGHT_T", p.dtype(CLASS_WEIGHT).unwrap_or(DType::F32))
    .flag("HAS_GRADIENT", dlogits.is_some())
    .flag("HAS_CLASS_WEIGHT", p.has(CLASS_WEIGHT))
    .flag("HAS_SMOOTHING", p.has(LABEL_SMOOTHING))
    .flag("HAS_SOFTCAP", p.has(SOFTCAP))
    .flag("HAS_LOGIT_SCALE", p.has(LOGIT_SCALE));
    let launches = [
        Launch::new("count_labels", 1, 1024),
        cluster.launch("row_loss", logits.rows.count),
        Launch::new("sum_losses", is_reduced.into(), 1024),
    ];
    let recipe = Recipe::of(source, &launches, move |args| {
        fields! {
            logits: args.rows(logits),
            dlogits: args.rows(dlogits),
            labels: args.address(LABELS),
            batch_labels: args.address(batch_labels),
            class_weight: args.address(CLASS_WEIGHT),
            dloss: args.address(DLOSS),
            divisor: args.address(DIVISOR),
            earlier_loss: args.address(EARLIER_LOSS),
            row_losses: if is_reduced { args.scratch(FACTORS_BYTES) } else { args.address(LOSS) },
            loss: args.address(LOSS),
            gradient_unit: args.address(GRADIENT_UNIT),
            factors: args.scratch(0),
            fault: args.fault,
            rows: logits.rows.count,
            batch_rows: batch.len(),
            classes: logits.rows.width,
            ignore_index,
            dloss_stride: usize::from(!is_reduced),
            smoothing: args.scalar(LABEL_SMOOTHING),
            z_loss: args.scalar(Z_LOSS),
            softcap: args.scalar(SOFTCAP),
            logit_scale: args.scalar(LOGIT_SCALE),
            grad_scale: args.scalar(GRAD_SCALE),
            is_mean: reduction == Reduction::Mean,
        }
    });
    Ok(recipe.scratch(
        FACTORS_BYTES + if is_reduced { logits.rows.count.min(MAX_BLOCKS) * size_of::<f32>() } else { 0 },
    ))
}
