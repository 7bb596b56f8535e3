//! [`LinearLogProbsBackward`] and its slots.

use crate::compose::linear_log_probs::backward as program;
use crate::op;

/// The gradients of [`LinearLogProbs`](super::LinearLogProbs), which takes the same options.
///
/// It makes the logits again. Their gradient is `dlog_probs · (one_hot − p) − dentropy · p · (ln p + entropy)` times the
/// slope of `z`, and is rounded to T. It is 0 in a row whose label is ignored, or is a [`Fault`](crate::Fault).
#[op("linear_log_probs_backward", program)]
pub struct LinearLogProbsBackward {
    linear_log_probs: slots![x, weight, labels],
    /// The gradient of the log-probabilities: an f32 for each row.
    #[slot(per_row(x), needs(dx, dweight, dbias))]
    dlog_probs: Input,
    linear_log_probs: slots![bias],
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
    linear_log_probs: slots![ignore_index, logit_scale, softcap, temperature, scratch_budget, max_kept_rows],
}
