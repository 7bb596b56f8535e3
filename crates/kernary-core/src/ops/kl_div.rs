//! [`KlDiv`] and its slots.

use super::divergence;
use crate::op;

/// The Kullback-Leibler divergence of log-probabilities from a target, and its gradient in the same pass.
///
/// With `t` the target, or its exponential with `log_target`, each element's loss is `t · (ln t − x)`, and 0
/// where `t` is 0, whatever `x` is. Its gradient is `−t`, times the reduction's factor, `grad_scale` and `dloss`.
/// A reduction over nothing gives 0.
#[op("kl_div", formula)]
pub struct KlDiv {
    /// Log-probabilities, `[.., V]` of T.
    #[slot(rows)]
    x: Input,
    /// Probabilities, like `x`.
    #[slot(like(x))]
    target: Input,
    /// The loss in f32: one element, or shaped like `x` with no reduction.
    #[slot(dtypes(F32), shape(All(x)), unless_reduced(reduction))]
    loss: Output,
    /// Receives the gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Option<Output>,
    /// The gradient of the loss, like `loss`.
    #[slot(dtypes(F32), shape(All(x)), unless_reduced(reduction), needs(dx))]
    dloss: Option<Input>,
    /// How elements are combined; [`KlReduction::BatchMean`] by default.
    reduction: KlReduction,
    /// Whether `target` holds log-probabilities.
    log_target: bool,
    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    #[slot(default(1.0, Finite), needs(dx))]
    grad_scale: f64,
}

choices! {
    /// How the elements of a KL divergence become the result.
    pub enum KlReduction {
        /// The sum divided by the number of rows, which is the mean divergence of a distribution.
        BatchMean = "batchmean",
        /// The sum divided by the number of elements.
        Mean = "mean",
        /// The sum.
        Sum = "sum",
        /// One loss for each element.
        None = "none",
    }
}

fn formula(op: Terms<'_>) {
    let (t, ln_t) = if op.log_target { (op.target.exp(), op.target) } else { (op.target, op.target.ln()) };
    let (loss, factor) = op.reduction.apply(divergence::weighted(t, ln_t - op.x), op.x.rows());
    op.loss.set(loss);
    op.dx.set(t * -divergence::upstream(factor, op.grad_scale, op.dloss));
}
