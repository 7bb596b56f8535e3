//! LAMB.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::lamb::*;

use super::optimizer::{Head, STEP_BYTES, Step};
use super::tensor_list::{Batch, THREADS};
use crate::{Arch, Gpu, Launch, Recipe, source_file};

const SLOTS: &[Slot] = &[
    PARAMS,
    GRADS,
    M,
    V,
    STEP,
    COPIES,
    TRUST_RATIOS,
    GRAD_NORM,
    LR_FACTOR,
    LOSS_SCALE_FACTOR,
    LR,
    BETA1,
    BETA2,
    EPS,
    WEIGHT_DECAY,
    LOSS_SCALE,
    MAX_GRAD_NORM,
    CLIP_EPS,
    MIN_TRUST,
    MAX_TRUST,
    BIAS_CORRECTION,
    EPS_INSIDE_SQRT,
    ADAPT_ONLY_WITH_DECAY,
    NO_GRAD_AVERAGING,
    SKIP_NON_FINITE,
    STOCHASTIC_ROUNDING,
    SEED,
    SHARD_SQUARES,
    WHOLE_SQUARES,
];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("lamb/two_pass", &OP, SLOTS, choose)]
}

fn choose(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[TRUST_RATIOS, SHARD_SQUARES, WHOLE_SQUARES])?;
    let step = Step::new(arch, p, source_file!("lamb.cu"))?;
    let launches = |batch: &Batch| {
        // A launch of no blocks is left out.
        let [moments, update] =
            [WHOLE_SQUARES, SHARD_SQUARES].map(|slot| if p.has(slot) { 0 } else { batch.chunks });
        [("lamb_moments", moments), ("lamb_ratios", batch.tensors.len()), ("lamb_update", update)]
            .map(|(entry, blocks)| Launch::new(entry, blocks, THREADS))
    };
    // The batches run one after another, so they share the room for two sums a chunk.
    let chunks = step.batches.iter().map(|batch| batch.chunks).max().unwrap_or(0);
    let ratios_at = chunks.saturating_mul(2 * size_of::<f32>()).saturating_add(STEP_BYTES);
    let [keeps_ratios, eps_inside, no_averaging] =
        [TRUST_RATIOS, EPS_INSIDE_SQRT, NO_GRAD_AVERAGING].map(|slot| p.has(slot));
    let adapts = !p.has(ADAPT_ONLY_WITH_DECAY) || p.has(WEIGHT_DECAY);
    let bias_correction = p.integer(BIAS_CORRECTION) as u32;
    let recipe = step.recipe(launches, move |args, head| {
        let ratios = if keeps_ratios { args.address(TRUST_RATIOS) } else { args.scratch(ratios_at) };
        Head {
            partials: args.scratch(STEP_BYTES),
            ratios: ratios + u64::from(head.first_tensor) * size_of::<f32>() as u64,
            shard_squares: args.address(SHARD_SQUARES),
            whole_squares: args.address(WHOLE_SQUARES),
            clip_eps: args.scalar(CLIP_EPS),
            grad_share: if no_averaging { 1.0 } else { head.grad_share },
            eps_inside: if eps_inside { head.eps_outside } else { 0.0 },
            eps_outside: if eps_inside { 0.0 } else { head.eps_outside },
            min_trust: args.scalar(MIN_TRUST),
            max_trust: args.scalar(MAX_TRUST),
            bias_correction,
            adapts: adapts.into(),
            ..head
        }
    });
    Ok(recipe.scratch(ratios_at.saturating_add(p.operands(PARAMS).len() * size_of::<f32>())))
}
