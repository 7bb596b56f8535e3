//! [`Rope`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Call, DType, Input, Output, Result, op};

/// Rotary position embedding of queries and keys in one launch, and with `backward` its gradient.
///
/// Each of the first `pairs` pairs of a head is turned by its angle: `(a, b) → (a·cos − b·sin, b·cos + a·sin)`,
/// in f32. Pair `i` is lanes `i` and `i + pairs`, or `2i` and `2i + 1` if `interleaved`. Later lanes pass through.
///
/// Dimensions may be in any order in memory, so for `[batch, seq, heads, dim]` pass a transposed view. For tables
/// that repeat each angle in both halves, as Hugging Face's do, pass the first half or set `lane_tables`. Form the
/// angles in f32 or better: bf16 cannot tell position 257 from 256.
#[op("rope", check, no_new)]
pub struct Rope {
    /// The queries, `[batch, heads, seq, dim]` of T.
    #[slot(floats, rank(4), needs(q_out), no_method)]
    q: Option<Input>,
    /// The result for `q`, like `q`.
    #[slot(like(q), needs(q), no_method)]
    q_out: Option<Output>,
    /// Stands in for `q` and `q_out`.
    #[slot(floats, rank(4), no_method)]
    q_in_place: Option<Update>,
    /// The keys, like `q` with any number of heads.
    #[slot(floats, rank(4), needs(k_out), no_method)]
    k: Option<Input>,
    /// The result for `k`, like `k`.
    #[slot(like(k), needs(k), no_method)]
    k_out: Option<Output>,
    /// Stands in for `k` and `k_out`.
    #[slot(rank(4), no_method)]
    k_in_place: Option<Update>,
    /// The cosines, `[batch or 1, seq, pairs]` of T or f32, with `2·pairs ≤ dim`.
    #[slot(rank(3))]
    cos: Input,
    /// The sines, like `cos`.
    #[slot(like(cos))]
    sin: Input,
    /// Pairs neighbouring lanes, as GPT-J and Llama 4 do.
    interleaved: bool,
    /// Turns the other way, which takes the gradients of the results to those of the inputs.
    backward: bool,
    /// The tables are `[batch or 1, seq, 2·pairs]`, and each lane has its own entry, as in Hugging Face's
    /// `x·cos + rotate_half(x)·sin`. That is right whether or not the two of a pair agree.
    lane_tables: bool,
}

impl<'a> Rope<'a> {
    /// Rotates `q` into `q_out`.
    pub fn new(
        q: impl Into<Input<'a>>,
        cos: impl Into<Input<'a>>,
        sin: impl Into<Input<'a>>,
        q_out: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(Q, q).input(COS, cos).input(SIN, sin).output(Q_OUT, q_out))
    }

    /// Rotates `q` where it is.
    pub fn in_place(
        q_in_place: impl Into<Output<'a>>,
        cos: impl Into<Input<'a>>,
        sin: impl Into<Input<'a>>,
    ) -> Self {
        Self(Call::new(&OP).output(Q_IN_PLACE, q_in_place).input(COS, cos).input(SIN, sin))
    }

    /// Rotates `k` into `k_out` as well.
    pub fn keys(self, k: impl Into<Input<'a>>, k_out: impl Into<Output<'a>>) -> Self {
        Self(self.0.input(K, k).output(K_OUT, k_out))
    }

    /// Rotates `k` where it is as well.
    pub fn keys_in_place(self, k: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(K_IN_PLACE, k))
    }
}

fn check(p: &Problem) -> Result<()> {
    let queries = rules::either(p, Q, Q_IN_PLACE)?;
    let (dtype, [batch, _, seq, dim]) = (p.layout(queries).dtype(), rules::dims(p, queries)?);
    if p.has(K) || p.has(K_IN_PLACE) {
        let keys = rules::either(p, K, K_IN_PLACE)?;
        let [_, heads, _, _] = rules::dims(p, keys)?;
        rules::dtype(p, keys, &[dtype])?;
        rules::shape(
            p,
            keys,
            &[batch, heads, seq, dim],
            format_args!("like {queries} apart from the heads"),
        )?;
    }
    rules::dtype(p, COS, &[dtype, DType::F32])?;
    let [tables, _, entries] = rules::dims(p, COS)?;
    let (entries, each) = match p.has(LANE_TABLES) {
        true => (entries.min(dim) / 2 * 2, "lane of a pair"),
        false => (entries.min(dim / 2), "pair"),
    };
    let needed = [if tables == 1 { 1 } else { batch }, seq, entries];
    rules::shape(
        p,
        COS,
        &needed,
        format_args!("an angle for each position of {queries} and each {each} to turn"),
    )
}

impl Arguments<'_> {
    /// The pairs that are turned in each head.
    pub fn pairs(self) -> usize {
        self.cos().shape()[2] / if self.lane_tables() { 2 } else { 1 }
    }
}
