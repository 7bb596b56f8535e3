//! The slots of [`AdamW`].

pub use super::adamw_config::AdamWConfig;
use crate::backend::{Access, Domain, OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// The parameters, all in f32 or all in bf16.
pub const PARAMS: Slot = Slot::list(0, "params", Access::Update);
/// Their gradients, each in any float dtype.
pub const GRADS: Slot = Slot::list(1, "grads", Access::Read);
/// The first moments, like `params`.
pub const M: Slot = Slot::list(2, "m", Access::Update);
/// The second moments, like `params`.
pub const V: Slot = Slot::list(3, "v", Access::Update);
/// The steps taken so far: one i64, which the op increments. Below 0 counts as 0.
pub const STEP: Slot = Slot::updated(4, "step");
/// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
pub const COPIES: Slot = Slot::list(5, "copies", Access::Write).optional();
/// For AMSGrad: the running maximum of `v`, like `params`, which takes the place of `v` in the update.
pub const MAX_V: Slot = Slot::list(6, "max_v", Access::Update).optional();
/// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
pub const GRAD_NORM: Slot = Slot::input(7, "grad_norm").optional();
/// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
pub const LR_FACTOR: Slot = Slot::input(8, "lr_factor").optional();
/// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
pub const LOSS_SCALE_FACTOR: Slot = Slot::input(9, "loss_scale_factor").optional();
/// The learning rate.
pub const LR: Slot = Slot::scalar(10, "lr", 1e-3, Domain::NonNegative);
/// The decay of the first moment.
pub const BETA1: Slot = Slot::scalar(11, "beta1", 0.9, Domain::Decay);
/// The decay of the second moment.
pub const BETA2: Slot = Slot::scalar(12, "beta2", 0.999, Domain::Decay);
/// Added to the denominator.
pub const EPS: Slot = Slot::scalar(13, "eps", 1e-8, Domain::NonNegative);
/// The share of the parameter removed for each unit of learning rate.
pub const WEIGHT_DECAY: Slot = Slot::scalar(14, "weight_decay", 0.01, Domain::NonNegative);
/// What the gradients are divided by; 1 by default.
pub const LOSS_SCALE: Slot = Slot::scalar(15, "loss_scale", 1.0, Domain::Positive);
/// The norm that the unscaled gradients are clipped to.
pub const MAX_GRAD_NORM: Slot = Slot::scalar(16, "max_grad_norm", f64::INFINITY, Domain::Limit);
/// Negates the gradients.
pub const MAXIMIZE: Slot = Slot::flag(17, "maximize");
/// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
pub const SKIP_NON_FINITE: Slot = Slot::flag(18, "skip_non_finite");
/// Rounds bf16 parameters and moments by [`rounding_noise`](super::rounding_noise), so that small updates are not lost.
pub const STOCHASTIC_ROUNDING: Slot = Slot::flag(19, "stochastic_rounding");
/// The seed of that noise.
pub const SEED: Slot = Slot::integer(20, "seed", 0);
/// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
/// someone has written to it, and the step starts from the copy.
pub const SYNCED_COPIES: Slot = Slot::list(21, "synced_copies", Access::Update).optional();
/// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
/// `step`. An empty tensor may have an empty count.
pub const TENSOR_STEPS: Slot = Slot::list(22, "tensor_steps", Access::Update).optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "adamw",
    &[
        PARAMS,
        GRADS,
        M,
        V,
        STEP,
        COPIES,
        MAX_V,
        GRAD_NORM,
        LR_FACTOR,
        LOSS_SCALE_FACTOR,
        LR,
        BETA1,
        BETA2,
        EPS,
        WEIGHT_DECAY,
        LOSS_SCALE,
        MAX_GRAD_NORM,
        MAXIMIZE,
        SKIP_NON_FINITE,
        STOCHASTIC_ROUNDING,
        SEED,
        SYNCED_COPIES,
        TENSOR_STEPS,
    ],
    check,
);

builder! {
    /// One AdamW step, as PyTorch's, over a list of tensors that share their hyperparameters.
    ///
    /// `kernary::optim::AdamW` owns the state and handles parameter groups; this is the op beneath it.
    /// With `t`, `c1`, `c2` and the moments as in [`Lamb`](super::Lamb), `g` as there for a `clip_eps` of 1e-6, and
    /// `η = lr · lr_factor`:
    ///
    /// ```text
    /// p = p · (1 − η · weight_decay) − η · (m / c1) / (√(v / c2) + eps)
    /// ```
    ///
    /// The quotient is 0 where its denominator is. In bf16, it is formed before the moments are rounded.
    AdamW
}

impl<'a> AdamW<'a> {
    /// A step with PyTorch's defaults, until [`config`](Self::config) is set.
    pub fn new(
        params: impl IntoIterator<Item: Into<Output<'a>>>,
        grads: impl IntoIterator<Item: Into<Input<'a>>>,
        m: impl IntoIterator<Item: Into<Output<'a>>>,
        v: impl IntoIterator<Item: Into<Output<'a>>>,
        step: impl Into<Output<'a>>,
    ) -> Self {
        Self(
            Call::new(&OP)
                .outputs(PARAMS, params)
                .inputs(GRADS, grads)
                .outputs(M, m)
                .outputs(V, v)
                .output(STEP, step),
        )
    }

    /// Sets the hyperparameters.
    pub fn config(self, config: &AdamWConfig) -> Self {
        Self(config.apply(self.0))
    }

    /// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
    pub fn copies(self, copies: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(COPIES, copies))
    }

    /// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
    /// someone has written to it, and the step starts from the copy.
    pub fn synced_copies(self, synced_copies: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(SYNCED_COPIES, synced_copies))
    }

    /// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
    /// `step`. An empty tensor may have an empty count.
    pub fn tensor_steps(self, tensor_steps: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(TENSOR_STEPS, tensor_steps))
    }

    /// For AMSGrad: the running maximum of `v`, like `params`, which takes the place of `v` in the update.
    pub fn max_v(self, max_v: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(MAX_V, max_v))
    }

    /// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
    pub fn grad_norm(self, grad_norm: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(GRAD_NORM, grad_norm))
    }

    /// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
    pub fn lr_factor(self, lr_factor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(LR_FACTOR, lr_factor))
    }

    /// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
    pub fn loss_scale_factor(self, loss_scale_factor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(LOSS_SCALE_FACTOR, loss_scale_factor))
    }

    /// What the gradients are divided by; 1 by default.
    pub fn loss_scale(self, loss_scale: f64) -> Self {
        Self(self.0.scalar(LOSS_SCALE, loss_scale))
    }

    /// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
    pub fn skip_non_finite(self, skip_non_finite: bool) -> Self {
        Self(self.0.integer(SKIP_NON_FINITE, skip_non_finite.into()))
    }

    /// Rounds bf16 parameters and moments stochastically from this seed, so that small updates are not lost.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self(self.0.integer(STOCHASTIC_ROUNDING, 1).integer(SEED, seed as i64))
    }
}

/// What is added to the norm when clipping, as in PyTorch's `clip_grad_norm_`.
pub const CLIP_EPS: f64 = 1e-6;

fn check(p: &Problem) -> Result<()> {
    super::optimizer_rules::check(p)
}
