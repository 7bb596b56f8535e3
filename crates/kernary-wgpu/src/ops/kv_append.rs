//! Extending a cache of keys and values.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kv_append::*;
use kernary_core::{FaultKind, Refusal};

use super::heads::{Heads, parts, strides};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("kv_append/pairs", &OP, OP.slots_through(WINDOW), choose)]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (op, [cosines, sines]) = (Arguments(p), Matrix::each(p, [COS, SIN])?);
    let [batch, _, tokens, dim] = std::array::from_fn(|axis| op.q().shape()[axis]);
    let (lengths, limit) = (Matrix::column(p, LENGTHS)?, op.length_limit());
    recipe.push(
        (Dispatch::new(&wgsl::ops::KV_RANGES, (batch * tokens.max(1)).div_ceil(THREADS)).may_fault())
            .elements("key_ranges", Matrix::of(p, KEY_RANGES)?)
            .elements("lengths", lengths)
            .count("kind", FaultKind::Length as usize)
            .count("limit", limit)
            .count("tokens", tokens)
            .count("window", op.window().min(i32::MAX.into()) as usize),
    )?;
    for (from, to) in [(Q, Q_OUT), (K, K_CACHE), (V, V_CACHE)] {
        let heads = p.layout(from).shape()[1];
        let tensors = [Heads::of(p, from, heads)?, Heads::of(p, to, heads)?];
        for part @ [sequences, heads] in
            &parts(&recipe.capabilities, [batch, heads], &tensors.map(|it| it.steps()))
        {
            let items = sequences.len() * heads.len() * tokens * dim.div_ceil(2);
            recipe.push(
                Dispatch::new(&wgsl::ops::KV_APPEND, items.div_ceil(THREADS))
                    .flag("INTERLEAVED", op.interleaved())
                    .flag("IS_CACHE", from != Q)
                    .elements("x", tensors[0].part(part))
                    .elements("y", tensors[1].part(part))
                    .elements("cosines", cosines.filter(|_| from != V))
                    .elements("sines", sines.filter(|_| from != V))
                    .elements("lengths", lengths.map(|lengths| lengths.rows(sequences)))
                    .param("strides", strides(&tensors.map(Some)))
                    .count("dim", dim)
                    .count("heads", heads.len())
                    .count("items", items)
                    .count("limit", limit)
                    .count("pairs", op.pairs())
                    .count("tokens", tokens),
            )?;
        }
    }
    Ok(())
}
