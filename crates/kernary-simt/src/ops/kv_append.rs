//! Extending a cache of keys and values.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kv_append::*;

use super::Matrix;
use super::heads::Heads;
use crate::{Gpu, Launch, Recipe, Source, fields};

const THREADS: usize = 128;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("kv_append/pairs", &OP, OP.slots_through(WINDOW), |_, p| choose(p))]
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[LENGTHS, KEY_RANGES])?;
    let (tensors, tables) =
        (Heads::each(p, [Q, K, V, Q_OUT, K_CACHE, V_CACHE])?, Matrix::each(p, [COS, SIN])?);
    let (op, window) = (Arguments(p), p.integer(WINDOW));
    let ([batch, heads, tokens, dim], kv_heads) =
        (std::array::from_fn(|axis| op.q().shape()[axis]), op.k().shape()[1]);
    let (pairs, limit) = (op.pairs(), op.length_limit());
    let widest = 16 / op.q().dtype().size();
    let is_aligned = tensors.iter().flatten().all(|tensor| tensor.is_aligned(widest))
        && tables.iter().flatten().all(|table| table.is_aligned(widest) && pairs.is_multiple_of(widest));
    let vector = if is_aligned { widest } else { 1 };
    let items = (heads + 2 * kv_heads).max(1) * dim.div_ceil(2 * vector).max(1);
    if items.max(batch) > i32::MAX as usize {
        return Err(Refusal::new("needs fewer than 2³¹ sequences, and pairs of lanes in a token"));
    }
    let source =
        (Source::portable("kv_append.cu").dtype("T", op.q().dtype()).dtype("TABLE_T", op.table_dtype()))
            .flag("INTERLEAVED", op.interleaved())
            .number("THREADS", THREADS)
            .number("VECTOR", vector);
    // One more block checks the lengths.
    let launch = Launch::new("kv_append", batch * tokens * items.div_ceil(THREADS) + 1, THREADS);
    let [batch, heads, kv_heads, tokens, dim, pairs] =
        [batch, heads, kv_heads, tokens, dim, pairs].map(|len| len as u32);
    Ok(Recipe::of(source, &[launch], move |args| {
        let [q, k, v, q_out, k_cache, v_cache] = tensors.map(|tensor| Heads::param(tensor, args));
        let ([cosines, sines], fault) = (tables.map(|table| args.rows(table)), args.fault);
        let [lengths, key_ranges] = [LENGTHS, KEY_RANGES].map(|slot| args.address(slot));
        fields! {
            q, k, v, q_out, k_cache, v_cache, cosines, sines, lengths, key_ranges, fault, limit, window,
            batch, heads, kv_heads, tokens, dim, pairs,
        }
    }))
}
