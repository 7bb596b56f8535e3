//! KL and Jensen-Shannon divergences.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{KlReduction, jsd, kl_div};
use kernary_core::{DType, Refusal};

use super::Matrix;
use super::elementwise::Deal;
use crate::{Gpu, Launch, Recipe, Source, fields};

/// Vectors for each thread. On an H200, `jsd.loss+grad` takes 527 µs with 1, 454 with 2 and 428 with 4.
const TURNS: usize = 4;
/// Scratch starts with the share of a counted row; the blocks' sums follow.
const SHARE_BYTES: usize = 16;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use kl_div::*;
            gpu.kernel(
                "kl_div/vector",
                &OP,
                &[X, TARGET, LOSS, DX, DLOSS, REDUCTION, LOG_TARGET, GRAD_SCALE],
                |_, p| choose(p, [X, TARGET, DX, LOSS, DLOSS, GRAD_SCALE], KlReduction::of(p, REDUCTION)),
            )
        },
        {
            use jsd::*;
            let slots = &[X, LOG_TARGET, LOSS, DX, DLOSS, LABELS, IGNORE_INDEX, BETA, GRAD_SCALE];
            gpu.kernel("jsd/vector", &OP, slots, |_, p| {
                p.require_contiguous(&[LABELS])?;
                choose(p, [X, LOG_TARGET, DX, LOSS, DLOSS, GRAD_SCALE], KlReduction::BatchMean)
            })
        },
    ]
}

fn choose(
    p: &Problem,
    [x, target, dx, loss, dloss, grad_scale]: [Slot; 6],
    reduction: KlReduction,
) -> Result<Recipe, Refusal> {
    let (is_jsd, per_element) = (*p.op() == jsd::OP, reduction == KlReduction::None);
    let labels = Some(jsd::LABELS).filter(|&slot| is_jsd && p.has(slot));
    let ignore_index = if is_jsd { p.integer(jsd::IGNORE_INDEX) } else { 0 };
    let matrices = Matrix::each(
        p,
        [Some(x), Some(target), Some(dx), per_element.then_some(loss), per_element.then_some(dloss)],
    )?;
    let present: Vec<_> = matrices.into_iter().flatten().collect();
    let rows = present[0].rows;
    let deal = if labels.is_some() { Deal::by_rows(&present) } else { Deal::joining_rows(&present) };
    let deal = deal.turns(TURNS);
    let share = match reduction {
        KlReduction::BatchMean => 1.0 / rows.count.max(1) as f64,
        KlReduction::Mean => 1.0 / (rows.count * rows.width).max(1) as f64,
        _ => 1.0,
    };
    let source = (deal.define(Source::portable("divergence.cu")))
        .dtype("T", present[0].dtype)
        .dtype("LABEL_T", labels.and_then(|slot| p.dtype(slot)).unwrap_or(DType::I64))
        .flag("IS_JSD", is_jsd)
        .flag("LOG_TARGET", is_jsd || p.has(kl_div::LOG_TARGET))
        .flag("HAS_LABELS", labels.is_some())
        .flag("PER_ELEMENT", per_element);
    let terms = deal.launch("terms");
    let blocks = terms.blocks;
    let launches = [
        Launch::new("count_rows", labels.is_some().into(), 1024),
        terms,
        Launch::new("sum_terms", (!per_element).into(), 1024),
    ];
    let recipe = Recipe::of(source, &launches, move |args| {
        let beta = if is_jsd { args.frame.scalar(jsd::BETA) } else { 0.0 };
        let [x, target, dx, losses, dlosses] = matrices.map(|matrix| args.rows(matrix));
        fields! {
        x, target, dx, losses, dlosses,
                   dloss: args.address((!per_element).then_some(dloss)),
                   labels: args.address(labels),
                   partials: args.scratch(SHARE_BYTES),
                   loss: args.address(loss),
                   counted_share: args.scratch(0),
                   grid: deal.grid(),
                   blocks,
                   rows: rows.count,
                   ignore_index,
                   share: share as f32,
                   grad_scale: args.scalar(grad_scale),
                   beta: beta as f32,
                   student_share: (1.0 - beta) as f32,
               }
    });
    Ok(recipe.scratch(if per_element { 0 } else { SHARE_BYTES + blocks * size_of::<f32>() }))
}
