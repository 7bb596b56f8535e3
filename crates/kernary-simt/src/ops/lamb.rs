//! LAMB.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::lamb::*;
use kernary_core::{DType, Refusal};

use super::optimizer::{CHUNK, Step};
use super::tensor_list::THREADS;
use crate::{Arch, Gpu, Launch, Recipe, Source};

const SLOTS: &[Slot] = OP.slots_through(TENSOR_STEPS);

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("lamb/two_pass", &OP, SLOTS, two_pass)]
}

/// The one-pass LAMB, for a driver with cooperative launches and multiprocessors with 196 KiB of shared memory.
pub fn on_chip(gpu: &Gpu) -> KernelDef {
    gpu.kernel("lamb/on_chip", &OP, SLOTS, one_pass)
}

fn one_pass(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    if p.has(SHARD_SQUARES) || p.has(WHOLE_SQUARES) {
        return Err(Refusal::new("needs whole tensors, since a step on shards is two calls"));
    }
    // Blocks on a multiprocessor, and the chunks that each holds. On an H200, `lamb bert-large` takes 2713 µs so,
    // 2796 with two loads ahead, and over 3000 with 2 and 6 or with 3 and 3.
    const RESIDENTS: usize = 3;
    const HELD_CHUNKS: usize = 4;
    let source = Source::portable("lamb_on_chip.cu").number("AHEAD", 1).number("BLOCKS", RESIDENTS);
    let step = Step::tuned(arch, p, |_| source.number("SLOTS", HELD_CHUNKS))?;

    let (params, most_blocks) = (p.operands(PARAMS), RESIDENTS * arch.multiprocessors);
    let most_held = HELD_CHUNKS * most_blocks * CHUNK;
    let total = |longest| -> u128 {
        params
            .iter()
            .map(|param| param.layout.len())
            .filter(|&len| len <= longest)
            .map(|len| len as u128)
            .sum()
    };
    // In each of these cases, two passes are faster.
    if params.iter().any(|param| param.layout.dtype() != DType::F32) {
        return Err(Refusal::new("needs f32 parameters"));
    }
    if 2 * total(most_held) < total(usize::MAX) {
        return Err(Refusal::new(format!("needs most parameters in tensors of up to {most_held} elements")));
    }
    if step.batches.len() > 1 && 2 * total(2 * CHUNK) > total(usize::MAX) {
        return Err(Refusal::new(
            "leaves a long list of small tensors to two passes, between which they stay in L2",
        ));
    }
    let shared_bytes = HELD_CHUNKS * CHUNK * size_of::<f32>();
    Ok(step.recipe(|batch| {
        let clear =
            Launch::new("lamb_clear", batch.chunks.max(batch.tensors.len()).div_ceil(THREADS), THREADS);
        let pass = Launch::new("lamb_on_chip", batch.chunks.min(most_blocks), THREADS);
        [clear, Launch { shared_bytes, is_cooperative: true, ..pass }]
    }))
}

fn two_pass(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    let step = Step::new(arch, p, "lamb.cu")?;
    Ok(step.recipe(|batch| {
        // A launch of no blocks is left out.
        let [moments, update] =
            [WHOLE_SQUARES, SHARD_SQUARES].map(|slot| if p.has(slot) { 0 } else { batch.chunks });
        [("lamb_moments", moments), ("lamb_ratios", batch.tensors.len()), ("lamb_update", update)]
            .map(|(entry, blocks)| Launch::new(entry, blocks, THREADS))
    }))
}
