//! [`AdamW`] and its slots.

pub use super::adamw_config::AdamWConfig;
use super::optimizer_rules::check;
use crate::op;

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
#[op("adamw", check)]
pub struct AdamW {
    /// The parameters, all in f32 or all in bf16.
    #[slot(dtypes(F32, Bf16))]
    params: Vec<Update>,
    /// Their gradients, each in any float dtype.
    #[slot(floats)]
    grads: Vec<Input>,
    /// The first moments, like `params`.
    #[slot(dtype_of(params))]
    m: Vec<Update>,
    /// The second moments, like `params`.
    #[slot(dtype_of(params))]
    v: Vec<Update>,
    /// The steps taken so far: one i64, which the op increments. Below 0 counts as 0.
    #[slot(single, dtypes(I64))]
    step: Update,
    /// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
    #[slot(dtypes(F16, Bf16))]
    copies: Option<Vec<Output>>,
    /// For AMSGrad: the running maximum of `v`, like `params`, which takes the place of `v` in the update.
    #[slot(dtype_of(params))]
    max_v: Option<Vec<Update>>,
    /// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
    #[slot(single, needs(max_grad_norm, skip_non_finite))]
    grad_norm: Option<Input>,
    /// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
    #[slot(single)]
    lr_factor: Option<Input>,
    /// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
    #[slot(single)]
    loss_scale_factor: Option<Input>,
    /// The learning rate.
    #[slot(default(1e-3, NonNegative), no_method)]
    lr: f64,
    /// The decay of the first moment.
    #[slot(default(0.9, Decay), no_method)]
    beta1: f64,
    /// The decay of the second moment.
    #[slot(default(0.999, Decay), no_method)]
    beta2: f64,
    /// Added to the denominator.
    #[slot(default(1e-8, NonNegative), no_method)]
    eps: f64,
    /// The share of the parameter removed for each unit of learning rate.
    #[slot(default(0.01, NonNegative), no_method)]
    weight_decay: f64,
    /// What the gradients are divided by; 1 by default.
    #[slot(default(1.0, Positive))]
    loss_scale: f64,
    /// The norm that the unscaled gradients are clipped to.
    #[slot(default(f64::INFINITY, Limit), needs(grad_norm), no_method)]
    max_grad_norm: f64,
    /// Negates the gradients.
    #[slot(no_method)]
    maximize: bool,
    /// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
    #[slot(needs(grad_norm))]
    skip_non_finite: bool,
    /// Rounds bf16 parameters and moments by [`rounding_noise`](super::rounding_noise), so that small updates are not lost.
    #[slot(no_method)]
    stochastic_rounding: bool,
    /// The seed of that noise.
    #[slot(default(0), needs(stochastic_rounding), no_method)]
    seed: i64,
    /// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
    /// someone has written to it, and the step starts from the copy.
    #[slot(dtypes(F16, Bf16))]
    synced_copies: Option<Vec<Update>>,
    /// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
    /// `step`. An empty tensor may have an empty count.
    #[slot(dtypes(I64))]
    tensor_steps: Option<Vec<Update>>,
}

impl<'a> AdamW<'a> {
    /// Sets the hyperparameters.
    pub fn config(self, config: &AdamWConfig) -> Self {
        Self(config.apply(self.0))
    }

    /// Rounds bf16 parameters and moments stochastically from this seed, so that small updates are not lost.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self(self.0.integer(STOCHASTIC_ROUNDING, 1).integer(SEED, seed as i64))
    }
}

/// What is added to the norm when clipping, as in PyTorch's `clip_grad_norm_`.
pub const CLIP_EPS: f64 = 1e-6;
