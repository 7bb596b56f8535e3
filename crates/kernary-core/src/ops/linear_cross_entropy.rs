//! [`LinearCrossEntropy`] and its slots.

use super::{Reduction, rules};
use crate::backend::Problem;
use crate::compose::linear_cross_entropy::program;
use crate::{Result, op};

/// An output layer fused with its [`CrossEntropy`](super::CrossEntropy), which holds the logits of only some
/// rows at a time.
///
/// The logits are `x · weightᵀ + bias`, rounded to T. With `g` their gradient, also held in T:
/// `dx = g · weight`, `dweight = gᵀ · x` and `dbias = Σ g` over the rows. In f16, `g` is held at full range
/// and scaled down afterwards, so an f32 `dx` or `dweight` loses nothing to underflow whatever the loss scale.
///
/// Any backend with [`Gemm`](super::Gemm) and cross-entropy has this op. `bias` needs copy as well, `dbias` also
/// fill, and `max_kept_rows` needs [`KeptRows`](super::KeptRows), embedding and fill.
#[op("linear_cross_entropy", program, check)]
pub struct LinearCrossEntropy {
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
    /// The loss in f32: one element, or `[..]` with no reduction.
    #[slot(per_row(x), unless_reduced(reduction))]
    loss: Output,
    /// A bias for each class, `[V]` of T.
    #[slot(dtype_of(x), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    bias: Option<Input>,
    /// Receives the gradient of `x`, in T or f32.
    #[slot(like(x), dtypes(F32))]
    dx: Option<Output>,
    /// Receives the gradient of `weight`, in T or f32. Leave it out for a frozen head.
    #[slot(
        dtype_of(x),
        dtypes(F32),
        shape(Axis(weight, 0), Last(x)),
        because("with rows as long as those of `x`"),
        read_if(accumulate)
    )]
    dweight: Option<Update>,
    /// Receives the gradient of `bias`, in T or f32.
    #[slot(
        dtype_of(x),
        dtypes(F32),
        shape(Axis(weight, 0)),
        because("one value for each row of `weight`"),
        needs(bias),
        read_if(accumulate)
    )]
    dbias: Option<Update>,
    /// Adds to what `dweight` and `dbias` hold, instead of replacing it.
    #[slot(needs(dweight, dbias))]
    accumulate: bool,
    /// A weight for each class, `[V]` of T or f32. It does not apply to the z-loss.
    #[slot(dtype_of(x), dtypes(F32), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    class_weight: Option<Input>,
    /// The gradient of the loss, like `loss`: with no reduction, one for each row.
    #[slot(per_row(x), unless_reduced(reduction), needs(dx, dweight, dbias))]
    dloss: Option<Input>,
    cross_entropy: slots![divisor, reduction, ignore_index, label_smoothing, z_loss, softcap],
    /// Multiplies the logits first: 1 by default, `1 / logits_scaling` for Granite.
    #[slot(default(1.0, Positive))]
    logit_scale: f64,
    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    #[slot(default(1.0, Finite), needs(dx, dweight, dbias))]
    grad_scale: f64,
    /// The most scratch to use, in bytes. The default, 0, takes a little under a quarter of the size of the logits, and at
    /// least 32 MiB or, up to 1 GiB, what chunks of 2048 rows need; with `max_kept_rows`, those of the kept rows, and their `dx` on top.
    /// Less is slower, and rounds a 16-bit `dweight` more often.
    #[slot(default(0), at_least(0), no_method)]
    scratch_budget: i64,
    /// A bound on the rows that are not ignored. Only that many are multiplied, so time falls in proportion. A bound
    /// that is too low is a [`Fault`](crate::Fault). The default, −1, is no bound.
    #[slot(default(-1), at_least(-1), no_method)]
    max_kept_rows: i64,
}

impl<'a> LinearCrossEntropy<'a> {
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
    rules::divisor_of_mean(p, DIVISOR, REDUCTION)
}
