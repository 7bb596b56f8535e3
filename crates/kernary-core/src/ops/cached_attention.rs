//! [`CachedAttention`] and its slots.

use super::kv_append::check_cache as check;
use super::{Attention, KvAppend, attention, kv_append};
use crate::{DType, Output, Program, Result, op};

/// Causal attention of new tokens to themselves and to a cache of the earlier ones, which it extends.
///
/// Only the device reads `lengths`, so one plan or graph serves every token, and the work follows the lengths and not
/// the capacity. Every layer takes the same `lengths`, so advancing them is left to the caller, or to the `counters` of
/// [`Sample`](super::Sample). Start the cache as zeros. A sequence that outgrows it is a [`Fault`](crate::Fault).
///
/// ```
/// use kernary::{Output, ops::CachedAttention};
///
/// let dev = kernary::best()?;
/// let cache = || dev.upload(&[0.0f32; 8], &[1, 1, 8, 1]);
/// let (mut k_cache, mut v_cache, q) = (cache()?, cache()?, dev.upload(&[0.0f32], &[1, 1, 1, 1])?);
/// for (length, value, mean) in [(0, 2.0f32, 2.0), (1, 4.0, 3.0)] {
///     let (v, lengths) = (dev.upload(&[value], q.shape())?, dev.upload(&[length], &[1])?);
///     let [y] = dev.eval(CachedAttention::new(&q, &q, &v, &lengths, &mut k_cache, &mut v_cache, Output::NEW))?;
///     assert_eq!(dev.download::<f32>(&y)?, [mean]);
/// }
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("cached_attention", check, program)]
pub struct CachedAttention {
    /// The new queries, `[batch, heads, tokens, dim]` of T.
    #[slot(floats, rank(4))]
    q: Input,
    /// The new keys, `[batch, kv_heads, tokens, dim]` of T.
    #[slot(dtype_of(q), rank(4))]
    k: Input,
    /// The new values, like `k`.
    #[slot(like(k))]
    v: Input,
    /// How many tokens each sequence has had so far, `[batch]` of i32.
    #[slot(dtypes(I32), shape(Axis(q, 0)), because("one for each sequence"))]
    lengths: Input,
    /// The cache of keys, `[batch, kv_heads, capacity, dim]` of T.
    #[slot(dtype_of(q), rank(4))]
    k_cache: Update,
    /// That of values.
    #[slot(like(k_cache))]
    v_cache: Update,
    /// The result, like `q`.
    #[slot(like(q))]
    y: Output,
    /// RoPE's cosines for every position, `[capacity, pairs]` of T or f32. Absent means no rotation.
    #[slot(dtype_of(q), dtypes(F32), rank(2), needs(sin))]
    cos: Option<Input>,
    /// The sines, like `cos`.
    #[slot(like(cos), needs(cos))]
    sin: Option<Input>,
    /// As in [`Rope`](super::Rope::interleaved).
    #[slot(needs(cos))]
    interleaved: bool,
    /// As in [`Attention`](Attention::sinks), like the options that follow.
    #[slot(dtype_of(q), dtypes(F32), shape(Axis(q, 1)), because("one for each head of `q`"))]
    sinks: Option<Input>,
    /// Multiplies the products; `1 / √dim` by default.
    #[slot(default(f64::INFINITY, Limit))]
    scale: f64,
    /// Squashes the scaled products; no cap by default.
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    /// The most keys that a query sees, with its own; all by default.
    #[slot(default(i64::MAX), at_least(1))]
    window: i64,
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let [q, k, v, lengths, k_cache, v_cache, y] = p.tensors([Q, K, V, LENGTHS, K_CACHE, V_CACHE, Y])?;
    let ranges = p.temporary("key ranges", DType::I32, &[q.shape()[0], q.shape()[2], 2])?;
    let append = KvAppend::new(q, k, v, lengths, k_cache, v_cache, Output::temporary("rotated"), ranges);
    let append = p.step(append).pass(kv_append::COS, COS).pass(kv_append::SIN, SIN);
    let [q] =
        append.pass(kv_append::INTERLEAVED, INTERLEAVED).pass(kv_append::WINDOW, WINDOW).temporaries()?;
    let attend = p.step(Attention::new(q, k_cache, v_cache, y).key_ranges(ranges));
    attend.pass(attention::SINKS, SINKS).pass(attention::SCALE, SCALE).pass(attention::SOFTCAP, SOFTCAP);
    Ok(())
}
