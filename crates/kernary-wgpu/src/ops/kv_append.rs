//! Extending a cache of keys and values.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kv_append::*;
use kernary_core::{FaultKind, Refusal};

use super::heads::{Heads, parts, strides};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::wgsl;

/// The two tables, the lengths, the ranges and the fault.
const OTHER_BINDINGS: usize = 5;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("kv_append/pairs", &OP, OP.slots_through(WINDOW), choose)]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (op, [cosines, sines]) = (Arguments(p), Matrix::each(p, [COS, SIN])?);
    let [batch, _, tokens, dim] = std::array::from_fn(|axis| op.q().shape()[axis]);
    let (lengths, key_ranges) = (Matrix::column(p, LENGTHS)?, Matrix::of(p, KEY_RANGES)?);
    // The workgroups that make the ranges, which the first dispatch has.
    let mut rangers = (batch * tokens.max(1)).div_ceil(THREADS);
    // A dispatch costs a barrier, so each takes as many pairs as the adapter can bind.
    let at_once = (recipe.capabilities.storage_buffers.saturating_sub(OTHER_BINDINGS) / 2).max(1);
    // Parts are cut between groups of heads.
    let group_count =
        Some(op.k().shape()[1]).filter(|&it| it > 0 && op.q().shape()[1].is_multiple_of(it)).unwrap_or(1);
    let pairs = [[Q, Q_OUT], [K, K_CACHE], [V, V_CACHE]];
    for chosen in pairs.chunks(at_once) {
        let mut tensors = [None; 6];
        for (tensor, &slot) in tensors.iter_mut().zip(pairs.as_flattened()) {
            *tensor =
                chosen.as_flattened().contains(&slot).then(|| Heads::of(p, slot, group_count)).transpose()?;
        }
        let steps = Vec::from_iter(tensors.iter().flatten().map(Heads::steps));
        for part @ [sequences, groups] in &parts(&recipe.capabilities, [batch, group_count], &steps) {
            let heads = pairs.map(|pair| {
                usize::from(chosen.contains(&pair)) * groups.len() * p.layout(pair[0]).shape()[1]
                    / group_count
            });
            let items = sequences.len() * heads.iter().sum::<usize>() * tokens * dim.div_ceil(2);
            let named = ["q", "q_out", "k", "k_cache", "v", "v_cache"].into_iter().zip(tensors);
            let dispatch = named.fold(
                Dispatch::new(&wgsl::ops::KV_APPEND, rangers + items.div_ceil(THREADS)).may_fault(),
                |dispatch, (name, tensor)| dispatch.elements(name, tensor.and_then(|it| it.part(part))),
            );
            recipe.push(
                (dispatch.flag("INTERLEAVED", op.interleaved()))
                    .elements("cosines", cosines)
                    .elements("sines", sines)
                    .elements("lengths", lengths)
                    .elements("key_ranges", key_ranges)
                    .count("first_sequence", sequences.start)
                    .count("rangers", std::mem::take(&mut rangers))
                    .count("kind", FaultKind::Length as usize)
                    .count("window", op.window().min(i32::MAX.into()) as usize)
                    .param("strides", strides(&tensors))
                    .count("dim", dim)
                    .count("end_of_q", heads[0])
                    .count("end_of_k", heads[0] + heads[1])
                    .count("heads", heads.iter().sum())
                    .count("items", items)
                    .count("limit", op.length_limit())
                    .count("pairs", op.pairs())
                    .count("tokens", tokens),
            )?;
        }
    }
    Ok(())
}
