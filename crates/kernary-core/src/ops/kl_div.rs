//! The slots of [`KlDiv`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// Log-probabilities, `[.., V]` of T.
pub const X: Slot = Slot::input(0, "x");
/// Probabilities, like `x`.
pub const TARGET: Slot = Slot::input(1, "target");
/// The loss in f32: one element, or shaped like `x` with no reduction.
pub const LOSS: Slot = Slot::output(2, "loss");
/// Receives the gradient of `x`, like `x`.
pub const DX: Slot = Slot::output(3, "dx").optional();
/// The gradient of the loss, like `loss`.
pub const DLOSS: Slot = Slot::input(4, "dloss").optional();
/// How elements are combined; [`KlReduction::BatchMean`] by default.
pub const REDUCTION: Slot = Slot::choice(5, "reduction", &["batchmean", "mean", "sum", "none"]);
/// Whether `target` holds log-probabilities.
pub const LOG_TARGET: Slot = Slot::flag(6, "log_target");
/// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
pub const GRAD_SCALE: Slot = Slot::scalar(7, "grad_scale", 1.0, Domain::Finite);

/// The op's definition.
pub static OP: OpDef =
    OpDef::new("kl_div", &[X, TARGET, LOSS, DX, DLOSS, REDUCTION, LOG_TARGET, GRAD_SCALE], check);

builder! {
    /// The Kullback-Leibler divergence of log-probabilities from a target, and its gradient in the same pass.
    ///
    /// With `t` the target, or its exponential with `log_target`, each element's loss is `t · (ln t − x)`, and 0
    /// where `t` is 0, whatever `x` is. Its gradient is `−t`, times the reduction's factor, `grad_scale` and `dloss`.
    /// A reduction over nothing gives 0.
    KlDiv
}

impl<'a> KlDiv<'a> {
    /// The loss alone, until [`dx`](Self::dx) is set.
    pub fn new(x: impl Into<Input<'a>>, target: impl Into<Input<'a>>, loss: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(X, x).input(TARGET, target).output(LOSS, loss))
    }

    /// Receives the gradient of `x`, like `x`.
    pub fn dx(self, dx: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(DX, dx))
    }

    /// The gradient of the loss, like `loss`.
    pub fn dloss(self, dloss: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DLOSS, dloss))
    }

    /// How elements are combined; [`KlReduction::BatchMean`] by default.
    pub fn reduction(self, reduction: KlReduction) -> Self {
        Self(self.0.integer(REDUCTION, reduction as i64))
    }

    /// Whether `target` holds log-probabilities.
    pub fn log_target(self, log_target: bool) -> Self {
        Self(self.0.integer(LOG_TARGET, log_target.into()))
    }

    /// Multiplies the gradient before it is rounded, as loss scaling needs; 1 by default.
    pub fn grad_scale(self, grad_scale: f64) -> Self {
        Self(self.0.scalar(GRAD_SCALE, grad_scale))
    }
}

/// How the elements of a KL divergence become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KlReduction {
    /// The sum divided by the number of rows, which is the mean divergence of a distribution.
    #[default]
    BatchMean,
    /// The sum divided by the number of elements.
    Mean,
    /// The sum.
    Sum,
    /// One loss for each element.
    None,
}

impl KlReduction {
    /// For backends: the reduction that a problem holds in `slot`.
    pub fn of(problem: &Problem, slot: Slot) -> Self {
        [Self::BatchMean, Self::Mean, Self::Sum, Self::None][problem.integer(slot) as usize]
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::float_rows(p, X)?.alike(p, &[TARGET, DX])?;
    for slot in [LOSS, DLOSS] {
        if KlReduction::of(p, REDUCTION) == KlReduction::None {
            rules::dtype(p, slot, &[DType::F32])?;
            rules::shape(p, slot, p.layout(X).shape(), "like `x`")?;
        } else {
            rules::single(p, slot, DType::F32)?;
        }
    }
    rules::needs(p, DLOSS, &[DX])?;
    rules::needs(p, GRAD_SCALE, &[DX])
}
