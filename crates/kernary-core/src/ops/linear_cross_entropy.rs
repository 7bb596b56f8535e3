//! The slots of [`LinearCrossEntropy`].

use super::Reduction;
use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The hidden states, `[.., H]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The output layer, `[V, H]` of T.
pub const WEIGHT: Slot = Slot::input(1, "weight");
/// The class of each row, `[..]` of i32 or i64.
pub const LABELS: Slot = Slot::input(2, "labels");
/// The loss in f32: one element, or `[..]` with no reduction.
pub const LOSS: Slot = Slot::output(3, "loss");
/// A bias for each class, `[V]` of T.
pub const BIAS: Slot = Slot::input(4, "bias").optional();
/// Receives the gradient of `x`, in T or f32.
pub const DX: Slot = Slot::output(5, "dx").optional();
/// Receives the gradient of `weight`, in T or f32. Leave it out for a frozen head.
pub const DWEIGHT: Slot = Slot::updated(6, "dweight").optional();
/// Receives the gradient of `bias`, in T or f32.
pub const DBIAS: Slot = Slot::updated(7, "dbias").optional();
/// Adds to what `dweight` and `dbias` hold, instead of replacing it.
pub const ACCUMULATE: Slot = Slot::flag(8, "accumulate");
/// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
pub const CLASS_WEIGHT: Slot = Slot::input(9, "class_weight").optional();
/// The gradient of the loss, like `loss`: with no reduction, one for each row.
pub const DLOSS: Slot = Slot::input(10, "dloss").optional();
/// Replaces both divisors of the mean: one f32, such as the kept tokens of all the batches whose gradients are accumulated.
pub const DIVISOR: Slot = Slot::input(11, "divisor").optional();
/// How rows are combined; [`Reduction::Mean`] by default.
pub const REDUCTION: Slot = Slot::choice(12, "reduction", &["mean", "sum", "none"]);
/// The label of rows to leave out; −100 by default.
pub const IGNORE_INDEX: Slot = Slot::integer(13, "ignore_index", -100);
/// The share of the target spread over all classes; 0 by default.
pub const LABEL_SMOOTHING: Slot = Slot::scalar(14, "label_smoothing", 0.0, Domain::Fraction);
/// The factor of the squared log-sum-exp; 0 by default.
pub const Z_LOSS: Slot = Slot::scalar(15, "z_loss", 0.0, Domain::NonNegative);
/// Squashes the scaled logits into ±`softcap`; no cap by default.
pub const SOFTCAP: Slot = Slot::scalar(16, "softcap", f64::INFINITY, Domain::Limit);
/// Multiplies the logits first: 1 by default, `1 / logits_scaling` for Granite.
pub const LOGIT_SCALE: Slot = Slot::scalar(17, "logit_scale", 1.0, Domain::Positive);
/// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
pub const GRAD_SCALE: Slot = Slot::scalar(18, "grad_scale", 1.0, Domain::Finite);
/// The most scratch to use, in bytes. The default, 0, takes a little under a quarter of the size of the logits, and at
/// least 32 MiB; with `max_kept_rows`, those of the kept rows, and their `dx` on top.
/// Less is slower, and rounds a 16-bit `dweight` more often.
pub const SCRATCH_BUDGET: Slot = Slot::integer(19, "scratch_budget", 0);
/// A bound on the rows that are not ignored. Only that many are multiplied, so time falls in proportion. A bound
/// that is too low is a [`Fault`](crate::Fault). The default, −1, is no bound.
pub const MAX_KEPT_ROWS: Slot = Slot::integer(20, "max_kept_rows", -1);

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "linear_cross_entropy",
    &[
        X,
        WEIGHT,
        LABELS,
        LOSS,
        BIAS,
        DX,
        DWEIGHT,
        DBIAS,
        ACCUMULATE,
        CLASS_WEIGHT,
        DLOSS,
        DIVISOR,
        REDUCTION,
        IGNORE_INDEX,
        LABEL_SMOOTHING,
        Z_LOSS,
        SOFTCAP,
        LOGIT_SCALE,
        GRAD_SCALE,
        SCRATCH_BUDGET,
        MAX_KEPT_ROWS,
    ],
    check,
);

builder! {
    /// An output layer fused with its [`CrossEntropy`](super::CrossEntropy), which holds the logits of only some
    /// rows at a time.
    ///
    /// The logits are `x · weightᵀ + bias`, rounded to T. With `g` their gradient, also held in T:
    /// `dx = g · weight`, `dweight = gᵀ · x` and `dbias = Σ g` over the rows. In f16, `g` is held at full range
    /// and scaled down afterwards, so an f32 `dx` or `dweight` loses nothing to underflow whatever the loss scale.
    ///
    /// Any backend with [`Gemm`](super::Gemm) and cross-entropy has this op. `bias` needs copy as well, `dbias` also
    /// fill, and `max_kept_rows` needs [`KeptRows`](super::KeptRows), embedding and fill.
    LinearCrossEntropy
}

impl<'a> LinearCrossEntropy<'a> {
    /// The loss alone, until a gradient is asked for.
    pub fn new(
        x: impl Into<Input<'a>>,
        weight: impl Into<Input<'a>>,
        labels: impl Into<Input<'a>>,
        loss: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(WEIGHT, weight).input(LABELS, labels).output(LOSS, loss))
    }

    /// A bias for each class, `[V]` of T.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(BIAS, bias))
    }

    /// Receives the gradient of `x`, in T or f32.
    pub fn dx(self, dx: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DX, dx))
    }

    /// Receives the gradient of `weight`, in T or f32. Leave it out for a frozen head.
    pub fn dweight(self, dweight: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DWEIGHT, dweight))
    }

    /// Receives the gradient of `bias`, in T or f32.
    pub fn dbias(self, dbias: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DBIAS, dbias))
    }

    /// Adds to what `dweight` and `dbias` hold, instead of replacing it.
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self(self.0.integer(ACCUMULATE, accumulate.into()))
    }

    /// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
    pub fn class_weight(self, class_weight: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(CLASS_WEIGHT, class_weight))
    }

    /// The gradient of the loss, like `loss`: with no reduction, one for each row.
    pub fn dloss(self, dloss: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DLOSS, dloss))
    }

    /// Replaces both divisors of the mean: one f32, such as the kept tokens of all the batches whose gradients are accumulated.
    pub fn divisor(self, divisor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DIVISOR, divisor))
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

    /// Multiplies the logits first: 1 by default, `1 / logits_scaling` for Granite.
    pub fn logit_scale(self, logit_scale: f64) -> Self {
        Self(self.0.scalar(LOGIT_SCALE, logit_scale))
    }

    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    pub fn grad_scale(self, grad_scale: f64) -> Self {
        Self(self.0.scalar(GRAD_SCALE, grad_scale))
    }

    /// The most scratch to use. See [`SCRATCH_BUDGET`] for the default, which 0 stands for.
    pub fn scratch_budget(self, bytes: usize) -> Self {
        Self(self.0.count(SCRATCH_BUDGET, bytes))
    }

    /// A bound on the rows that are not ignored. Only that many are multiplied, so time falls in proportion.
    ///
    /// A bound that is too low is a [`Fault`](crate::Fault). 0 is a bound too, for a batch that is all ignored.
    pub fn max_kept_rows(self, rows: usize) -> Self {
        Self(self.0.count(MAX_KEPT_ROWS, rows))
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    let ([classes, _], either) = (rules::dims(p, WEIGHT)?, [x.dtype(), DType::F32]);
    for (slot, dtypes) in [(WEIGHT, &either[..1]), (DWEIGHT, &either)] {
        rules::dtype(p, slot, dtypes)?;
        rules::shape(p, slot, &[classes, x.width()], "with rows as long as those of `x`")?;
    }
    for (slot, dtypes) in [(BIAS, &either[..1]), (DBIAS, &either), (CLASS_WEIGHT, &either)] {
        rules::dtype(p, slot, dtypes)?;
        rules::shape(p, slot, &[classes], "one value for each row of `weight`")?;
    }
    rules::dtype(p, DX, &either)?;
    rules::shape(p, DX, p.layout(X).shape(), "like `x`")?;
    x.labelled(p, LABELS, REDUCTION, [LOSS, DLOSS], DIVISOR)?;
    rules::at_least(p, SCRATCH_BUDGET, 0)?;
    rules::at_least(p, MAX_KEPT_ROWS, -1)?;
    rules::needs(p, DBIAS, &[BIAS])?;
    rules::needs(p, ACCUMULATE, &[DWEIGHT, DBIAS])?;
    rules::needs(p, DLOSS, &[DX, DWEIGHT, DBIAS])?;
    rules::needs(p, GRAD_SCALE, &[DX, DWEIGHT, DBIAS])
}
