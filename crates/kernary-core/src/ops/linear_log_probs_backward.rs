//! [`LinearLogProbsBackward`] and its slots.

use crate::compose::linear_log_probs::backward as program;
use crate::op;

/// The gradients of [`LinearLogProbs`](super::LinearLogProbs), which takes the same options.
///
/// It makes the logits again. Their gradient is `dlog_probs · (one_hot − p) − dentropy · p · (ln p + entropy)` times the
/// slope of `z`, and is rounded to T. It is 0 in a row whose label is ignored, or is a [`Fault`](crate::Fault).
#[op("linear_log_probs_backward", program)]
pub struct LinearLogProbsBackward {
    /// The hidden states, `[.., H]` of T.
    #[slot(rows)]
    x: Input,
    /// The output layer, `[V, H]` of T.
    #[slot(
        dtype_of(x),
        rank(2),
        shape(Axis(weight, 0), Last(x)),
        because("with rows as long as those of `x`")
    )]
    weight: Input,
    /// The class of each row, `[..]` of i32 or i64.
    #[slot(labels(x))]
    labels: Input,
    /// The gradient of the log-probabilities: an f32 for each row.
    #[slot(per_row(x), needs(dx, dweight, dbias))]
    dlog_probs: Input,
    /// A bias for each class, `[V]` of T.
    #[slot(dtype_of(x), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    bias: Option<Input>,
    /// The gradient of the entropies, like `dlog_probs`.
    #[slot(per_row(x))]
    dentropy: Option<Input>,
    /// Receives the gradient of `x`, in T or f32.
    #[slot(like(x), dtypes(F32))]
    dx: Option<Output>,
    /// Receives the gradient of `weight`, in T or f32.
    #[slot(like(weight), dtypes(F32))]
    dweight: Option<Output>,
    /// Receives the gradient of `bias`, in T or f32.
    #[slot(like(bias), dtypes(F32), needs(bias))]
    dbias: Option<Output>,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100))]
    ignore_index: i64,
    /// Multiplies the logits first; 1 by default.
    #[slot(default(1.0, Positive))]
    logit_scale: f64,
    /// Squashes the scaled logits into ±`softcap`; no cap by default.
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    /// Divides the logits last; 1 by default.
    #[slot(default(1.0, Positive))]
    temperature: f64,
    /// As [that of linear cross-entropy](super::linear_cross_entropy::SCRATCH_BUDGET).
    #[slot(default(0), at_least(0))]
    scratch_budget: i64,
    /// As [that of linear cross-entropy](super::linear_cross_entropy::MAX_KEPT_ROWS).
    #[slot(default(-1), at_least(-1))]
    max_kept_rows: i64,
}
