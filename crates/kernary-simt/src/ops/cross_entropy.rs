//! Cross-entropy.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::cross_entropy::*;
use kernary_core::{DType, Refusal};

use super::Matrix;
use super::cluster::Cluster;
use crate::recipe::MAX_BLOCKS;
use crate::{Gpu, Launch, Recipe, Source, fields};

const SLOTS: &[Slot] = OP.slots_through(GRADIENT_UNIT);

/// Scratch starts with the kernel's `Factors`. Its `Tally`s follow, and then the losses.
const FACTORS_BYTES: usize = 16;
const TALLY_BYTES: usize = 16;
/// The labels that are worth a block of their own.
const TALLY_LABELS: usize = 16384;
/// What a block of the narrow kernel holds. A row is at most a 128th of that.
const NARROW_BYTES: usize = 40 << 10;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("cross_entropy/narrow", &OP, SLOTS, |_, p| {
            let Matrix { rows, dtype, .. } = logits(p)?;
            let row_bytes = (rows.width.saturating_mul(dtype.size()).div_ceil(4) | 1).saturating_mul(4);
            let threads = [256, 128].into_iter().find(|threads| row_bytes <= NARROW_BYTES / threads);
            match threads.filter(|_| (1..=rows.count.max(128) / 4).contains(&rows.width)) {
                Some(threads) => {
                    recipe(p, Cluster::alone(threads, threads * row_bytes), Some(row_bytes / dtype.size()))
                }
                None => Err(Refusal::no_gain("gains only with few classes and many rows")),
            }
        }),
        gpu.kernel("cross_entropy/on_chip", &OP, SLOTS, |arch, p| {
            if !p.has(DLOGITS) && !p.has(LOGITS_IN_PLACE) {
                return Err(Refusal::no_gain(
                    "gains nothing without a gradient, since the loss takes one pass",
                ));
            }
            recipe(p, Cluster::holding_row(arch, logits(p)?)?, None)
        }),
        gpu.kernel("cross_entropy/streamed", &OP, SLOTS, |arch, p| {
            recipe(p, Cluster::streamed(arch, logits(p)?.rows.width)?, None)
        }),
    ]
}

fn logits(p: &Problem) -> Result<Matrix, Refusal> {
    Matrix::of(p, if p.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE })
}

/// With a `held_stride`, each thread takes a row.
fn recipe(p: &Problem, cluster: Cluster, held_stride: Option<usize>) -> Result<Recipe, Refusal> {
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
    let (tally_count, rows) =
        (Some(batch.len() / TALLY_LABELS).filter(|&it| it > 1).unwrap_or(0).min(1024), logits.rows.count);
    let (entry, loss_count) = match held_stride {
        Some(_) => ("narrow_row_losses", rows.div_ceil(cluster.threads)),
        None => ("row_loss", rows),
    };
    let launches = [
        Launch::new("tally_labels", tally_count, 1024),
        Launch::new("count_labels", 1, 1024),
        cluster.launch(entry, loss_count),
        Launch::new("sum_losses", is_reduced.into(), 1024),
    ];
    let losses = FACTORS_BYTES + tally_count * TALLY_BYTES;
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
            row_losses: if is_reduced { args.scratch(losses) } else { args.address(LOSS) },
            loss: args.address(LOSS),
            gradient_unit: args.address(GRADIENT_UNIT),
            factors: args.scratch(0),
            tallies: args.scratch(FACTORS_BYTES),
            fault: args.fault,
            rows,
            batch_rows: batch.len(),
            classes: logits.rows.width,
            ignore_index,
            dloss_stride: usize::from(!is_reduced),
            tally_count,
            loss_count,
            smoothing: args.scalar(LABEL_SMOOTHING),
            z_loss: args.scalar(Z_LOSS),
            softcap: args.scalar(SOFTCAP),
            logit_scale: args.scalar(LOGIT_SCALE),
            grad_scale: args.scalar(GRAD_SCALE),
            is_mean: reduction == Reduction::Mean,
            is_reduced,
            held_stride: held_stride.unwrap_or(0) as u32,
        }
    });
    Ok(recipe.scratch(losses + if is_reduced { loss_count.min(MAX_BLOCKS) * size_of::<f32>() } else { 0 }))
}
