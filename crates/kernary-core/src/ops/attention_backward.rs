//! [`AttentionBackward`] and its slots.

use super::attention::check;
use crate::op;

/// The gradients of [`Attention`](super::Attention), which makes the scores again. Its options must be the same.
///
/// With `P = exp(score − lse)`: `dv = Pᵀ·dy`, and the gradient of the scores is `P · (dy·vᵀ − Σ y·dy)`. Both may be
/// rounded to T before they are multiplied.
#[op("attention_backward", check)]
pub struct AttentionBackward {
    attention: slots![q, k, v],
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
    attention: slots![key_ranges],
    /// As in the forward pass. `lse` has them too, so only `dsinks` needs them.
    #[slot(dtype_of(q), dtypes(F32), shape(Axis(q, 1)), because("one for each head of `q`"))]
    sinks: Option<Input>,
    /// Receives their gradient.
    #[slot(like(sinks), needs(sinks))]
    dsinks: Option<Output>,
    attention: slots![scale, softcap, causal, window],
}
