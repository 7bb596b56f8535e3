//! [`CrossEntropy`] and its slots.

use super::rules;
use crate::backend::{Problem, Rule};
use crate::{Call, Input, Output, Result, op};

/// Softmax cross-entropy, and its gradient in the same pass if one is asked for.
///
/// For a row `x` of `V` logits with label `y`, class weights `w` and smoothing `α`:
///
/// ```text
/// z    = softcap · tanh(logit_scale · x / softcap), or logit_scale · x with no cap
/// L    = ln Σ exp(z)
/// loss = (1 − α) · w[y] · (L − z[y]) + (α / V) · Σ w[j] · (L − z[j]) + z_loss · L²
/// ```
///
/// The gradient is that of the reduced loss, times `grad_scale` and `dloss`, rounded to T last.
/// A row labelled `ignore_index` has zero loss and gradient, whatever its logits hold. With no softcap,
/// logits of −∞ mask their classes, which makes a smoothed loss infinite.
///
/// Any other label outside `0..V` is a [`Fault`](crate::Fault): its row gets a NaN loss and a
/// zero gradient, and does not count towards the mean's divisors.
#[op("cross_entropy", check, no_new)]
pub struct CrossEntropy {
    /// The logits, `[.., V]` of T.
    #[slot(rows, no_method)]
    logits: Option<Input>,
    /// The logits, to be overwritten by their gradient. Stands in for `logits` and `dlogits`.
    #[slot(rows, no_method)]
    logits_in_place: Option<Update>,
    /// The class of each row, `[..]` of i32 or i64.
    #[slot(dtypes(I32, I64))]
    labels: Input,
    /// The loss in f32: one element, or `[..]` with no reduction.
    #[slot(dtypes(F32), shape(All(labels)), unless_reduced(reduction))]
    loss: Output,
    /// Receives the gradient, like `logits`.
    #[slot(like(logits), needs(logits))]
    dlogits: Option<Output>,
    /// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
    class_weight: Option<Input>,
    /// The gradient of the loss, like `loss`. Being on the device, it can change between graph replays.
    #[slot(dtypes(F32), shape(All(labels)), unless_reduced(reduction), needs(dlogits, logits_in_place))]
    dloss: Option<Input>,
    /// How rows are combined; [`Reduction::Mean`] by default.
    reduction: Reduction,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100))]
    ignore_index: i64,
    /// The share of the target spread over all classes; 0 by default.
    #[slot(default(0.0, Fraction))]
    label_smoothing: f64,
    /// The factor of the squared log-sum-exp; 0 by default.
    #[slot(default(0.0, NonNegative))]
    z_loss: f64,
    /// Squashes the scaled logits into ±`softcap`; no cap by default.
    #[slot(default(f64::INFINITY, Limit))]
    softcap: f64,
    /// Multiplies the logits first; 1 by default.
    #[slot(default(1.0, Positive))]
    logit_scale: f64,
    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    #[slot(default(1.0, Finite), needs(dlogits, logits_in_place))]
    grad_scale: f64,
    /// Replaces both divisors of the mean: one f32, such as the kept tokens of all the batches whose gradients are accumulated.
    #[slot(single)]
    divisor: Option<Input>,
    /// For a call on some rows of a batch: all the batch's labels, of i32 or i64 in any shape. They take the place of
    /// `labels` in the mean's divisors and in finding a fault.
    #[slot(dtypes(I32, I64), no_method)]
    batch_labels: Option<Input>,
    /// For a call on some rows of a batch: one f32 that is added to the reduced loss.
    #[slot(single, no_method)]
    earlier_loss: Option<Input>,
    /// Receives one f32, `u`, and the gradient is written divided by it, which keeps it within the range of f16.
    ///
    /// `u = |grad_scale| · logit_scale · d · (|s| · w + 64 · z_loss · |t|) / 1024`, where `d` is the largest `|dloss|` of a row
    /// whose label is a class and not ignored (0 if there is no such row, else 1 with no `dloss`), `w` is the largest
    /// `|class_weight|` or 1, and `s` and `t` are what the reduction multiplies a row's loss and z-loss by. If that is not a
    /// normal f32, `u` is 1.
    #[slot(single, needs(dlogits, logits_in_place), no_method)]
    gradient_unit: Option<Output>,
}

impl<'a> CrossEntropy<'a> {
    /// The loss alone, until [`dlogits`](Self::dlogits) is set.
    pub fn new(
        logits: impl Into<Input<'a>>,
        labels: impl Into<Input<'a>>,
        loss: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(LOGITS, logits).input(LABELS, labels).output(LOSS, loss))
    }

    /// The loss, with the gradient written over the logits.
    pub fn in_place(
        logits_in_place: impl Into<Output<'a>>,
        labels: impl Into<Input<'a>>,
        loss: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).output(LOGITS_IN_PLACE, logits_in_place).input(LABELS, labels).output(LOSS, loss))
    }
}

choices! {
    /// How the losses of the rows become the result.
    pub enum Reduction {
        /// The sum over the kept rows, divided by the sum of their class weights; the z-loss is divided by their
        /// count. A divisor of 0 gives a zero loss and gradient, where PyTorch gives NaN.
        Mean = "mean",
        /// The sum.
        Sum = "sum",
        /// One loss for each row.
        None = "none",
    }
}

fn check(p: &Problem) -> Result<()> {
    let logits = rules::either(p, LOGITS, LOGITS_IN_PLACE)?;
    Rule::ANY.labels(logits).check(p, LABELS)?;
    Rule::ANY.per_column(logits).check(p, CLASS_WEIGHT)?;
    if p.has(EARLIER_LOSS) && Arguments(p).reduction() == Reduction::None {
        return Err(p.invalid(format!("{EARLIER_LOSS} is set, but needs a {REDUCTION} of mean or sum")));
    }
    rules::divisor_of_mean(p, DIVISOR, REDUCTION)
}
