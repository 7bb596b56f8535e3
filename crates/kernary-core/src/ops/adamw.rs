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
    lamb: slots![params, grads, m, v, step, copies],
    /// For AMSGrad: the running maximum of `v`, like `params`, which takes the place of `v` in the update.
    #[slot(dtype_of(params))]
    max_v: Option<Vec<Update>>,
    lamb: slots![grad_norm, lr_factor, loss_scale_factor, lr, beta1, beta2],
    /// Added to the denominator.
    #[slot(default(1e-8, NonNegative), no_method)]
    eps: f64,
    /// The share of the parameter removed for each unit of learning rate.
    #[slot(default(0.01, NonNegative), no_method)]
    weight_decay: f64,
    lamb: slots![loss_scale, max_grad_norm],
    /// Negates the gradients.
    #[slot(no_method)]
    maximize: bool,
    lamb: slots![skip_non_finite, stochastic_rounding, seed, synced_copies, tensor_steps],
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
