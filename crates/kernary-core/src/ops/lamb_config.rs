//! The variants of LAMB.

use super::lamb;
use crate::Call;

choices! {
    /// Where LAMB corrects for moments that start at zero.
    pub enum BiasCorrection {
        /// `m` is divided by `c1` and `v` by `c2`, as in Adam.
        Moments = "moments",
        /// The moments are used as they are, and the learning rate is multiplied by `√c2 / c1`. Since the trust
        /// ratio cancels the size of the update, this acts as a warm-up.
        StepSize = "step_size",
        /// Nowhere.
        None = "none",
    }
}

/// A variant of [`Lamb`](super::Lamb) and its hyperparameters. Start from a preset and change its fields.
///
/// ```
/// let mut config = kernary::ops::LambConfig::apex().lr(2e-3);
/// config.max_trust = 1.0;
/// assert_eq!((config.weight_decay, config.max_grad_norm), (0.01, Some(1.0)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LambConfig {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// The share of the parameter added to the update.
    pub weight_decay: f64,
    /// The global norm that the unscaled gradients are clipped to.
    pub max_grad_norm: Option<f64>,
    /// Added to the norm when clipping.
    pub clip_eps: f64,
    /// The least trust ratio. The ratio of 1 for a zero norm escapes both bounds.
    pub min_trust: f64,
    /// The greatest trust ratio, or infinity for no limit.
    pub max_trust: f64,
    /// Where the bias correction applies.
    pub bias_correction: BiasCorrection,
    /// Whether `eps` is added under the square root.
    pub eps_inside_sqrt: bool,
    /// Whether the trust ratio applies even with no weight decay.
    pub always_adapt: bool,
    /// Whether the gradient enters the first moment times `1 − beta1`.
    pub grad_averaging: bool,
}

impl LambConfig {
    /// `optax.lamb` with its defaults, and a learning rate of 1e-3.
    pub const fn optax() -> Self {
        Self {
            lr: 1e-3,
            betas: (0.9, 0.999),
            eps: 1e-6,
            weight_decay: 0.0,
            max_grad_norm: None,
            clip_eps: 0.0,
            min_trust: 0.0,
            max_trust: f64::INFINITY,
            bias_correction: BiasCorrection::Moments,
            eps_inside_sqrt: false,
            always_adapt: true,
            grad_averaging: true,
        }
    }

    /// Apex's `FusedLAMB` with its defaults: a weight decay of 0.01 and clipping to a norm of 1.
    pub const fn apex() -> Self {
        Self { weight_decay: 0.01, max_grad_norm: Some(1.0), always_adapt: false, ..Self::optax() }
    }

    /// timm's `Lamb` with its defaults, which are Apex's.
    pub const fn timm() -> Self {
        Self::apex()
    }

    /// DeepSpeed's `FusedLamb` with its defaults.
    pub const fn deepspeed() -> Self {
        Self {
            eps: 1e-8,
            clip_eps: 1e-6,
            min_trust: 0.01,
            max_trust: 10.0,
            bias_correction: BiasCorrection::StepSize,
            ..Self::optax()
        }
    }

    /// The same with another learning rate.
    pub const fn lr(self, lr: f64) -> Self {
        Self { lr, ..self }
    }

    /// The same with another weight decay.
    pub const fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The same with another clipping norm, or with none.
    pub const fn max_grad_norm(self, max_grad_norm: Option<f64>) -> Self {
        Self { max_grad_norm, ..self }
    }

    pub(super) fn apply<'a>(&self, call: Call<'a>) -> Call<'a> {
        call.scalar(lamb::LR, self.lr)
            .scalar(lamb::BETA1, self.betas.0)
            .scalar(lamb::BETA2, self.betas.1)
            .scalar(lamb::EPS, self.eps)
            .scalar(lamb::WEIGHT_DECAY, self.weight_decay)
            .scalar(lamb::MAX_GRAD_NORM, self.max_grad_norm.unwrap_or(f64::INFINITY))
            .scalar(lamb::CLIP_EPS, self.clip_eps)
            .scalar(lamb::MIN_TRUST, self.min_trust)
            .scalar(lamb::MAX_TRUST, self.max_trust)
            .integer(lamb::BIAS_CORRECTION, self.bias_correction as i64)
            .integer(lamb::EPS_INSIDE_SQRT, self.eps_inside_sqrt.into())
            .integer(lamb::ADAPT_ONLY_WITH_DECAY, (!self.always_adapt).into())
            .integer(lamb::NO_GRAD_AVERAGING, (!self.grad_averaging).into())
    }
}
