//! The slots of [`Rope`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The queries, `[batch, heads, seq, dim]` of T.
pub const Q: Slot = Slot::input(0, "q").optional();
/// The result for `q`, like `q`.
pub const Q_OUT: Slot = Slot::output(1, "q_out").optional();
/// Stands in for `q` and `q_out`.
pub const Q_IN_PLACE: Slot = Slot::updated(2, "q_in_place").optional();
/// The keys, like `q` with any number of heads.
pub const K: Slot = Slot::input(3, "k").optional();
/// The result for `k`, like `k`.
pub const K_OUT: Slot = Slot::output(4, "k_out").optional();
/// Stands in for `k` and `k_out`.
pub const K_IN_PLACE: Slot = Slot::updated(5, "k_in_place").optional();
/// The cosines, `[batch or 1, seq, pairs]` of T or f32, with `2·pairs ≤ dim`.
pub const COS: Slot = Slot::input(6, "cos");
/// The sines, like `cos`.
pub const SIN: Slot = Slot::input(7, "sin");
/// Pairs neighbouring lanes, as GPT-J and Llama 4 do.
pub const INTERLEAVED: Slot = Slot::flag(8, "interleaved");
/// Turns the other way, which takes the gradients of the results to those of the inputs.
pub const BACKWARD: Slot = Slot::flag(9, "backward");

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("rope", &[Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN, INTERLEAVED, BACKWARD], check);

builder! {
    /// Rotary position embedding of queries and keys in one launch, and with `backward` its gradient.
    ///
    /// Each of the first `pairs` pairs of a head is turned by its angle: `(a, b) → (a·cos − b·sin, b·cos + a·sin)`,
    /// in f32. Pair `i` is lanes `i` and `i + pairs`, or `2i` and `2i + 1` if `interleaved`. Later lanes pass through.
    ///
    /// Dimensions may be in any order in memory, so for `[batch, seq, heads, dim]` pass a transposed view. For tables
    /// that repeat each angle in both halves, as Hugging Face's do, pass the first half. Form the angles in f32 or
    /// better: bf16 cannot tell position 257 from 256.
    Rope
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

    /// Pairs neighbouring lanes, as GPT-J and Llama 4 do.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self(self.0.integer(INTERLEAVED, interleaved.into()))
    }

    /// Turns the other way, which takes the gradients of the results to those of the inputs.
    pub fn backward(self, backward: bool) -> Self {
        Self(self.0.integer(BACKWARD, backward.into()))
    }
}

fn check(p: &Problem) -> Result<()> {
    let queries = rules::either(p, Q, Q_IN_PLACE)?;
    let dtype = rules::float_rows(p, queries)?.dtype();
    let [batch, _, seq, dim] = rules::dims(p, queries)?;
    for (input, output) in [(Q, Q_OUT), (K, K_OUT)] {
        rules::needs(p, input, &[output])?;
        rules::needs(p, output, &[input])?;
        if p.has(input) {
            rules::float_rows(p, input)?.alike(p, &[output])?;
        }
    }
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
    let [tables, _, pairs] = rules::dims(p, COS)?;
    let needed = [if tables == 1 { 1 } else { batch }, seq, pairs.min(dim / 2)];
    rules::shape(
        p,
        COS,
        &needed,
        format_args!("an angle for each position of {queries} and each pair to turn"),
    )?;
    rules::float_rows(p, COS)?.alike(p, &[SIN])
}
