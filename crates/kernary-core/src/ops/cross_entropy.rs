//! The slots of [`CrossEntropy`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The logits, `[.., V]` of T.
pub const LOGITS: Slot = Slot::input(0, "logits").optional();
/// The logits, to be overwritten by their gradient. Stands in for `logits` and `dlogits`.
pub const LOGITS_IN_PLACE: Slot = Slot::updated(1, "logits_in_place").optional();
/// The class of each row, `[..]` of i32 or i64.
pub const LABELS: Slot = Slot::input(2, "labels");
/// The loss in f32: one element, or `[..]` with no reduction.
pub const LOSS: Slot = Slot::output(3, "loss");
/// Receives the gradient, like `logits`.
pub const DLOGITS: Slot = Slot::output(4, "dlogits").optional();
/// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
pub const CLASS_WEIGHT: Slot = Slot::input(5, "class_weight").optional();
/// The gradient of the loss, like `loss`. Being on the device, it can change between graph replays.
pub const DLOSS: Slot = Slot::input(6, "dloss").optional();
/// How rows are combined; [`Reduction::Mean`] by default.
pub const REDUCTION: Slot = Slot::choice(7, "reduction", &["mean", "sum", "none"]);
/// The label of rows to leave out; −100 by default.
pub const IGNORE_INDEX: Slot = Slot::integer(8, "ignore_index", -100);
/// The share of the target spread over all classes; 0 by default.
pub const LABEL_SMOOTHING: Slot = Slot::scalar(9, "label_smoothing", 0.0, Domain::Fraction);
/// The factor of the squared log-sum-exp; 0 by default.
pub const Z_LOSS: Slot = Slot::scalar(10, "z_loss", 0.0, Domain::NonNegative);
/// Squashes the scaled logits into ±`softcap`; no cap by default.
pub const SOFTCAP: Slot = Slot::scalar(11, "softcap", f64::INFINITY, Domain::Limit);
/// Multiplies the logits first; 1 by default.
pub const LOGIT_SCALE: Slot = Slot::scalar(12, "logit_scale", 1.0, Domain::Positive);
/// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
pub const GRAD_SCALE: Slot = Slot::scalar(13, "grad_scale", 1.0, Domain::Finite);
/// Replaces both divisors of the mean: one f32, such as the kept tokens of all the batches whose gradients are accumulated.
pub const DIVISOR: Slot = Slot::input(14, "divisor").optional();
/// For a call on some rows of a batch: all the batch's labels, of i32 or i64 in any shape. They take the place of
/// `labels` in the mean's divisors and in finding a fault.
pub const BATCH_LABELS: Slot = Slot::input(15, "batch_labels").optional();
/// For a call on some rows of a batch: one f32 that is added to the reduced loss.
pub const EARLIER_LOSS: Slot = Slot::input(16, "earlier_loss").optional();
/// Receives one f32, `u`, and the gradient is written divided by it, which keeps it within the range of f16.
///
/// `u = |grad_scale| · logit_scale · d · (|s| · w + 64 · z_loss · |t|) / 1024`, where `d` is the largest `|dloss|` of a row
/// whose label is a class and not ignored (0 if there is no such row, else 1 with no `dloss`), `w` is the largest
/// `|class_weight|` or 1, and `s` and `t` are what the reduction multiplies a row's loss and z-loss by. If that is not a
/// normal f32, `u` is 1.
pub const GRADIENT_UNIT: Slot = Slot::output(17, "gradient_unit").optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "cross_entropy",
    &[
        LOGITS,
        LOGITS_IN_PLACE,
        LABELS,
        LOSS,
        DLOGITS,
        CLASS_WEIGHT,
        DLOSS,
        REDUCTION,
        IGNORE_INDEX,
        LABEL_SMOOTHING,
        Z_LOSS,
        SOFTCAP,
        LOGIT_SCALE,
        GRAD_SCALE,
        DIVISOR,
        BATCH_LABELS,
        EARLIER_LOSS,
        GRADIENT_UNIT,
    ],
    check,
);

builder! {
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
    CrossEntropy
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

    /// Receives the gradient, like `logits`.
    pub fn dlogits(self, dlogits: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DLOGITS, dlogits))
    }

    /// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
    pub fn class_weight(self, class_weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(CLASS_WEIGHT, class_weight))
    }

    /// The gradient of the loss, like `loss`. Being on the device, it can change between graph replays.
    pub fn dloss(self, dloss: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DLOSS, dloss))
    }

    /// How rows are combined; [`Reduction::Mean`] by default.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self(self.0.integer(REDUCTION, reduction as i64))
    }

    /// The label of rows to leave out; −100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self(self.0.integer(IGNORE_INDEX, ignore_index))
    }

    /// The share of the target spread over all classes; 0 by default.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self(self.0.scalar(LABEL_SMOOTHING, label_smoothing))
    }

    /// The factor of the squared log-sum-exp; 0 by default.
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self(self.0.scalar(Z_LOSS, z_loss))
    }

    /// Squashes the scaled logits into ±`softcap`; no cap by default.
    pub fn softcap(self, softcap: f64) -> Self {
        Self(self.0.scalar(SOFTCAP, softcap))
    }

    /// Multiplies the logits first; 1 by default.
    pub fn logit_scale(self, logit_scale: f64) -> Self {
        Self(self.0.scalar(LOGIT_SCALE, logit_scale))
    }

    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    pub fn grad_scale(self, grad_scale: f64) -> Self {
        Self(self.0.scalar(GRAD_SCALE, grad_scale))
    }

    /// Replaces both divisors of the mean: one f32, such as the kept tokens of all the batches whose gradients are accumulated.
    pub fn divisor(self, divisor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DIVISOR, divisor))
    }
}

/// How the losses of the rows become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum over the kept rows, divided by the sum of their class weights; the z-loss is divided by their
    /// count. A divisor of 0 gives a zero loss and gradient, where PyTorch gives NaN.
    #[default]
    Mean,
    /// The sum.
    Sum,
    /// One loss for each row.
    None,
}

impl Reduction {
    /// For backends: the reduction that a problem holds in `slot`.
    pub fn of(problem: &Problem, slot: Slot) -> Self {
        [Self::Mean, Self::Sum, Self::None][problem.integer(slot) as usize]
    }
}

fn check(p: &Problem) -> Result<()> {
    let logits = rules::float_rows(p, rules::either(p, LOGITS, LOGITS_IN_PLACE)?)?;
    rules::needs(p, DLOGITS, &[LOGITS])?;
    logits.alike(p, &[DLOGITS])?;
    logits.labelled(p, LABELS, REDUCTION, [LOSS, DLOSS], DIVISOR)?;
    logits.per_column(p, &[CLASS_WEIGHT])?;
    rules::dtype(p, BATCH_LABELS, DType::INDICES)?;
    rules::single(p, EARLIER_LOSS, DType::F32)?;
    if p.has(EARLIER_LOSS) && Reduction::of(p, REDUCTION) == Reduction::None {
        return Err(p.invalid(format!("{EARLIER_LOSS} is set, but needs a {REDUCTION} of mean or sum")));
    }
    rules::single(p, GRADIENT_UNIT, DType::F32)?;
    rules::needs(p, GRADIENT_UNIT, &[DLOGITS, LOGITS_IN_PLACE])?;
    rules::needs(p, DLOSS, &[DLOGITS, LOGITS_IN_PLACE])?;
    rules::needs(p, GRAD_SCALE, &[DLOGITS, LOGITS_IN_PLACE])
}
