//! [`Attention`] and its slots.

use std::ops::Range;

use super::{families, rules};
use crate::backend::Problem;
use crate::{Result, op};

/// The widest head.
pub const MAX_DIM: usize = 256;
/// The most keys, and the most queries of all the heads that share them.
pub const MAX_LEN: usize = (1 << 30) - 1;

/// Scaled dot-product attention, `y = softmax(scale · q·kᵀ) · v`, which never holds the whole matrix of scores.
///
/// Each run of `heads / kv_heads` heads shares its keys and values. The last query has the position of the last key.
/// A query sees the keys that every mask allows, and gets zeros if there are none. The weights may be rounded to T
/// before they multiply `v`. Keys and values must be finite even where they are masked.
///
/// Dimensions may be in any order in memory, so for `[batch, seq, heads, dim]` pass a transposed view.
///
/// ```
/// use kernary::{Output, ops::Attention};
///
/// let dev = kernary::best()?;
/// let (q, v) = (dev.upload(&[0.0f32; 3], &[1, 1, 3, 1])?, dev.upload(&[1.0f32, 3.0, 7.0], &[1, 1, 3, 1])?);
/// // Two packed sequences: the first two tokens, and the third.
/// let ranges = dev.upload(&[0, 2, 0, 2, 2, 3], &[1, 3, 2])?;
/// let [y] = dev.eval(Attention::new(&q, &q, &v, Output::NEW).causal(true).key_ranges(&ranges))?;
/// assert_eq!(dev.download::<f32>(&y)?, [1.0, 2.0, 7.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("attention", check)]
pub struct Attention {
    /// The queries, `[batch, heads, queries, dim]` of T, with `dim` from 1 to [256](super::attention::MAX_DIM).
    #[slot(floats, rank(4))]
    q: Input,
    /// The keys, `[batch, kv_heads, keys, dim]` of T.
    #[slot(dtype_of(q), rank(4))]
    k: Input,
    /// The values, like `k`.
    #[slot(like(k))]
    v: Input,
    /// The result, like `q`.
    #[slot(like(q))]
    y: Output,
    /// Receives `ln Σ exp` of each query's scores and sink, `[batch, heads, queries]` of f32, for the backward pass.
    #[slot(per_row(q))]
    lse: Option<Output>,
    /// The first key that each query may see and the one after its last, `[batch, queries, 2]` of i32. This states
    /// padding, packed sequences or the length of a cache. A range may be empty, or reach beyond the keys.
    #[slot(dtypes(I32))]
    key_ranges: Option<Input>,
    /// A further score for each head, whose value is zero: `[heads]` of T or f32.
    #[slot(dtype_of(q), dtypes(F32), shape(Axis(q, 1)), because("one for each head of `q`"))]
    sinks: Option<Input>,
    /// Multiplies the products; `1 / √dim` by default.
    #[slot(default(f64::INFINITY, Limit))]
    scale: f64,
    /// Squashes the scaled products into ±`softcap`; no cap by default.
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    /// Hides the keys after a query's position.
    causal: bool,
    /// Hides the keys that are this many positions from a query's, or more; none by default.
    #[slot(default(i64::MAX), at_least(1))]
    window: i64,
}

pub(super) fn check(p: &Problem) -> Result<()> {
    let slots = families::Attention::of(p.op());
    let (q, k) = (slots.q, slots.k);
    let ([batch, heads, queries, dim], [_, kv_heads, keys, _]) = (rules::dims(p, q)?, rules::dims(p, k)?);
    rules::shape(p, k, &[batch, kv_heads, keys, dim], format_args!("with the batch and width of {q}"))?;
    rules::shape(p, slots.key_ranges, &[batch, queries, 2], "a start and an end for each query")?;
    let message = if heads == 0 || kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
        format!(
            "{q} has {heads} heads, but must have a multiple of the {kv_heads} of {k}, and each at least 1"
        )
    } else if !(1..=MAX_DIM).contains(&dim) {
        format!("{q} has heads of width {dim}, but that must be from 1 to {MAX_DIM}")
    } else if (heads / kv_heads * queries).max(keys) > MAX_LEN {
        let sharing = heads / kv_heads * queries;
        format!("{k} has {keys} keys for {sharing} rows of {q}, but each must be at most {MAX_LEN}")
    } else {
        return Ok(());
    };
    Err(p.invalid(message))
}

/// For backends: the dimensions of a call of either pass, and how far its queries see.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the slots name them")]
pub struct Sizes {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
    /// How many keys a query sees before its own position. It is at most `keys`.
    pub before: usize,
    /// How many after it. It is at most `queries`.
    pub after: usize,
}

impl Sizes {
    /// Reads the problem.
    pub fn of(p: &Problem) -> Self {
        let slots = families::Attention::of(p.op());
        let [[batch, heads, queries, dim], [_, kv_heads, keys, _]] =
            [slots.q, slots.k].map(|slot| std::array::from_fn(|axis| p.layout(slot).shape()[axis]));
        let reach = usize::try_from(p.integer(slots.window) - 1).unwrap_or(usize::MAX);
        let after = if p.has(slots.causal) { 0 } else { reach.min(queries) };
        Self { batch, heads, kv_heads, queries, keys, dim, before: reach.min(keys), after }
    }

    /// The heads that share their keys.
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// The factor that the value of the slot `scale` stands for.
    pub fn scale(self, given: f64) -> f64 {
        if given.is_finite() { given } else { (self.dim as f64).sqrt().recip() }
    }

    /// The keys that `causal` and `window` allow a query.
    pub fn visible(self, query: usize) -> Range<usize> {
        let back = |position: usize| position.saturating_sub(self.queries).min(self.keys);
        back((query + self.keys).saturating_sub(self.before))..back(query + self.keys + self.after + 1)
    }

    /// About how many scores those leave in all.
    pub fn scores(self) -> f64 {
        (self.batch * self.heads * self.queries) as f64 * self.visible(self.queries / 2).len() as f64
    }
}
