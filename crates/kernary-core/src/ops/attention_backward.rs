//! [`AttentionBackward`] and its slots.

use super::attention::check;
use crate::op;

/// The gradients of [`Attention`](super::Attention), which makes the scores again. Its options must be the same.
///
/// With `P = exp(score − lse)`: `dv = Pᵀ·dy`, and the gradient of the scores is `P · (dy·vᵀ − Σ y·dy)`. Both may be
/// rounded to T before they are multiplied.
#[op("attention_backward", check)]
pub struct AttentionBackward {
    /// The queries, `[batch, heads, queries, dim]` of T.
    #[slot(floats, rank(4))]
    q: Input,
    /// The keys, `[batch, kv_heads, keys, dim]` of T.
    #[slot(dtype_of(q), rank(4))]
    k: Input,
    /// The values, like `k`.
    #[slot(like(k))]
    v: Input,
    /// The result of the forward pass.
    #[slot(like(q))]
    y: Input,
    /// Its `lse`.
    #[slot(per_row(q))]
    lse: Input,
    /// The gradient of `y`.
    #[slot(like(q))]
    dy: Input,
    /// Receives that of `q`.
    #[slot(like(q))]
    dq: Output,
    /// Receives that of `k`.
    #[slot(like(k))]
    dk: Output,
    /// Receives that of `v`.
    #[slot(like(k))]
    dv: Output,
    /// As in the forward pass.
    #[slot(dtypes(I32))]
    key_ranges: Option<Input>,
    /// As in the forward pass. `lse` has them too, so only `dsinks` needs them.
    #[slot(dtype_of(q), dtypes(F32), shape(Axis(q, 1)), because("one for each head of `q`"))]
    sinks: Option<Input>,
    /// Receives their gradient.
    #[slot(like(sinks), needs(sinks))]
    dsinks: Option<Output>,
    /// As in the forward pass.
    #[slot(default(f64::INFINITY, Limit))]
    scale: f64,
    /// As in the forward pass.
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    /// As in the forward pass.
    causal: bool,
    /// As in the forward pass.
    #[slot(default(i64::MAX), at_least(1))]
    window: i64,
}
