//! The hyperparameters of AdamW.

use super::adamw;
use crate::Call;

/// The hyperparameters of [`AdamW`](super::AdamW). Start from the default, which is PyTorch's.
///
/// ```
/// let mut config = kernary::ops::AdamWConfig::default().lr(3e-4);
/// config.betas = (0.9, 0.95);
/// assert_eq!((config.weight_decay, config.max_grad_norm), (0.01, None));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamWConfig {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// The share of the parameter removed for each unit of learning rate.
    pub weight_decay: f64,
    /// The global norm that the unscaled gradients are clipped to.
    pub max_grad_norm: Option<f64>,
    /// Whether the gradients are negated.
    pub maximize: bool,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.01,
            max_grad_norm: None,
            maximize: false,
        }
    }
}

impl AdamWConfig {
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
        call.scalar(adamw::LR, self.lr)
            .scalar(adamw::BETA1, self.betas.0)
            .scalar(adamw::BETA2, self.betas.1)
            .scalar(adamw::EPS, self.eps)
            .scalar(adamw::WEIGHT_DECAY, self.weight_decay)
            .scalar(adamw::MAX_GRAD_NORM, self.max_grad_norm.unwrap_or(f64::INFINITY))
            .integer(adamw::MAXIMIZE, self.maximize.into())
    }
}
