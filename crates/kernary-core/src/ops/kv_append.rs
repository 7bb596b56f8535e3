//! [`KvAppend`] and its slots.

use super::{families, rules};
use crate::backend::Problem;
use crate::{DType, Result, op};

/// The first half of [`CachedAttention`](super::CachedAttention), in one launch: it rotates new queries and keys as
/// [`Rope`](super::Rope) does, stores the keys and values in a cache, and says which of those each query sees.
///
/// A sequence whose tokens do not fit is a [`Fault`](crate::Fault). Its cache stays as it is, and its rows of the
/// outputs are zero.
#[op("kv_append", check)]
pub struct KvAppend {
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
    /// Receives the rotated queries.
    #[slot(like(q))]
    q_out: Output,
    /// Receives the [`key_ranges`](super::Attention::key_ranges) of causal attention to the cache, `[batch, tokens,
    /// 2]`.
    #[slot(dtypes(I32))]
    key_ranges: Output,
    /// RoPE's cosines for every position, `[capacity, pairs]` of T or f32. Absent means no rotation.
    #[slot(dtype_of(q), dtypes(F32), rank(2), needs(sin))]
    cos: Option<Input>,
    /// The sines, like `cos`.
    #[slot(like(cos), needs(cos))]
    sin: Option<Input>,
    /// Pairs neighbouring lanes, as in [`Rope`](super::Rope::interleaved).
    #[slot(needs(cos))]
    interleaved: bool,
    /// The most keys that a query sees, with its own; all by default.
    #[slot(default(i64::MAX), at_least(1))]
    window: i64,
}

fn check(p: &Problem) -> Result<()> {
    let [batch, _, tokens, _] = rules::dims(p, Q)?;
    check_cache(p)?;
    rules::shape(p, KEY_RANGES, &[batch, tokens, 2], "a start and an end for each query")
}

pub(super) fn check_cache(p: &Problem) -> Result<()> {
    let &families::Cache { q, k, k_cache, cos, .. } = families::Cache::of(p.op());
    let ([batch, _, tokens, dim], [_, kv_heads, ..]) = (rules::dims(p, q)?, rules::dims::<4>(p, k)?);
    let [_, _, capacity, _] = rules::dims(p, k_cache)?;
    rules::shape(p, k, &[batch, kv_heads, tokens, dim], format_args!("like {q} apart from the heads"))?;
    rules::shape(
        p,
        k_cache,
        &[batch, kv_heads, capacity, dim],
        format_args!("like {k} apart from the tokens"),
    )?;
    rules::countable(p, k_cache, "positions", capacity)?;
    rules::countable(p, q, "tokens", tokens)?;
    let pairs = p.optional(cos).map_or(0, |cos| cos.shape()[1]).min(dim / 2);
    rules::shape(
        p,
        cos,
        &[capacity, pairs],
        format_args!("an angle for each position of {k_cache} and each pair to turn"),
    )
}

impl Arguments<'_> {
    /// The pairs that are turned in each head.
    pub fn pairs(self) -> usize {
        self.cos().map_or(0, |cos| cos.shape()[1])
    }

    /// The tokens that the cache has room for.
    pub fn capacity(self) -> usize {
        self.k_cache().shape()[2]
    }

    /// The least length that leaves no room for the new tokens.
    pub fn length_limit(self) -> usize {
        (self.capacity() + 1).saturating_sub(self.q().shape()[2])
    }

    /// The dtype of the angles' tables.
    pub fn table_dtype(self) -> DType {
        self.cos().unwrap_or(self.q()).dtype()
    }
}
