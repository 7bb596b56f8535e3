//! [`LinearLogProbs`] and its slots.

use crate::backend::Problem;
use crate::compose::linear_log_probs::forward as program;
use crate::{Result, op};

/// An output layer that gives each token's log-probability and more, and holds the logits of only some rows at a time.
///
/// With the logits `x · weightᵀ + bias` rounded to T, `p` is the softmax of
/// `z = softcap · tanh(logit_scale · logits / softcap) / temperature`. Each output has an f32 for each row. A row labelled
/// `ignore_index` gets 0, and −1 as its top token. Any other label outside `0..V` is a [`Fault`](crate::Fault), and its
/// log-probability is NaN.
#[op("linear_log_probs", program, check)]
pub struct LinearLogProbs {
    linear_cross_entropy: slots![x, weight, labels],
    /// `ln p[label]`, which stays accurate as `p` nears 1.
    #[slot(per_row(x))]
    log_probs: Output,
    /// A bias for each class, `[V]` of T.
    #[slot(dtype_of(x), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    bias: Option<Input>,
    /// Receives `−Σ p·ln p`.
    #[slot(per_row(x))]
    entropy: Option<Output>,
    /// Receives the first class with the greatest logit. There may then be up to 2²⁴, which an f32 holds exactly.
    #[slot(per_row(x))]
    top_token: Option<Output>,
    /// Receives the mean of `z`.
    #[slot(per_row(x))]
    mean_logit: Option<Output>,
    /// Receives `ln Σ p²`.
    #[slot(per_row(x))]
    log_collision: Option<Output>,
    linear_cross_entropy: slots![ignore_index, logit_scale, softcap],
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

fn check(p: &Problem) -> Result<()> {
    match p.layout(WEIGHT).shape()[0] {
        0 => Err(p.invalid(format!("{WEIGHT} has no rows, but must have one for each class"))),
        classes if classes > 1 << f32::MANTISSA_DIGITS && p.has(TOP_TOKEN) => {
            Err(p.invalid(format!("{WEIGHT} has {classes} rows, but with {TOP_TOKEN} must have at most 2²⁴")))
        }
        _ => Ok(()),
    }
}
