//! LAMB.

use std::iter::empty;

use serde::{Deserialize, Serialize};

use super::Optimizer;
use super::rule::{Config, Rule};
use crate::backend::OpDef;
use crate::ops::{self, BiasCorrection, LambConfig};
use crate::{Call, Error, Input, Output, Result};

/// The LAMB optimizer. [`ops::Lamb`] gives the formula, and [`Optimizer`] the methods.
///
/// Implementations of LAMB differ enough to change how a model converges, so there is no default. Start from a preset
/// of `LambConfig` and change its fields. All have `lr` 1e-3, `betas` (0.9, 0.999),
/// `grad_averaging` on and `eps_inside_sqrt` off.
///
/// | Field | `optax()` | `apex()`, `timm()` | `deepspeed()` |
/// | --- | --- | --- | --- |
/// | `eps` | 1e-6 | 1e-6 | 1e-8 |
/// | `weight_decay` | 0 | 0.01 | 0 |
/// | `max_grad_norm` | none | 1 | none |
/// | `clip_eps` | 0 | 0 | 1e-6 |
/// | `min_trust`, `max_trust` | 0, ∞ | 0, ∞ | 0.01, 10 |
/// | `bias_correction` | `Moments` | `Moments` | `StepSize` |
/// | `always_adapt` | on | off: no trust ratio without weight decay | on |
/// | `p[0]` after the step of the example below, with no weight decay | 2.646447 | 2.9 | 2.888197 |
///
/// Apex's `use_nvlamb` is `always_adapt`, timm's `trust_clip` is a `max_trust` of 1, and DeepSpeed's `min_coeff` and
/// `max_coeff` are `min_trust` and `max_trust`. Apex's `adam_w_mode=False`, timm's `caution` and `decoupled_decay`, and
/// optax's `eps_root` together with `eps` have no counterpart.
///
/// ```
/// use kernary::optim::{Lamb, LambConfig};
///
/// let dev = kernary::best()?;
/// let mut params = [dev.upload(&[3.0f32, 4.0], &[2])?];
/// let grads = [dev.upload(&[0.6f32, 0.8], &[2])?];
///
/// let mut lamb = Lamb::new(&dev, &params, LambConfig::optax().lr(0.1))?;
/// lamb.step(&mut params, &grads)?;
/// assert!((dev.download::<f32>(&params[0])?[0] - 2.646447).abs() < 1e-5);
/// # Ok::<(), kernary::Error>(())
/// ```
pub type Lamb = Optimizer<LambConfig>;

impl Lamb {
    /// Each parameter's trust ratio in the latest step that was not skipped, or 0 before the first. Waits for
    /// the device.
    pub fn trust_ratios(&self) -> Result<Vec<f32>> {
        self.download_trust_ratios()
    }
}

const BIAS_CORRECTIONS: &[(&str, BiasCorrection)] = &[
    ("moments", BiasCorrection::Moments),
    ("step_size", BiasCorrection::StepSize),
    ("none", BiasCorrection::None),
];

/// JSON has no infinity, so a limit that is absent is `null`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GroupRecord {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    max_grad_norm: Option<f64>,
    clip_eps: f64,
    min_trust: f64,
    max_trust: Option<f64>,
    bias_correction: String,
    eps_inside_sqrt: bool,
    always_adapt: bool,
    grad_averaging: bool,
}

fn unknown_correction(found: &dyn std::fmt::Debug) -> Error {
    let names: Vec<_> = BIAS_CORRECTIONS.iter().map(|(name, _)| name).collect();
    Error::invalid(
        ops::lamb::OP.name(),
        format!("`bias_correction` is {found:?}, but must be one of {names:?}"),
    )
}

impl Config for LambConfig {}

impl Rule for LambConfig {
    const OP: &'static OpDef = &ops::lamb::OP;

    type Record = GroupRecord;

    fn call<'a>(&self, step: Output<'a>) -> Call<'a> {
        let none = empty::<Output<'a>>;
        ops::Lamb::new(none(), empty::<Input<'a>>(), none(), none(), step).config(self).into()
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn clipping_norm(&self) -> Option<f64> {
        self.max_grad_norm
    }

    fn to_record(&self) -> Result<GroupRecord> {
        let correction = BIAS_CORRECTIONS.iter().find(|(_, known)| *known == self.bias_correction);
        Ok(GroupRecord {
            lr: self.lr,
            betas: self.betas,
            eps: self.eps,
            weight_decay: self.weight_decay,
            max_grad_norm: self.max_grad_norm.filter(|limit| limit.is_finite()),
            clip_eps: self.clip_eps,
            min_trust: self.min_trust,
            max_trust: Some(self.max_trust).filter(|limit| limit.is_finite()),
            bias_correction: correction.ok_or_else(|| unknown_correction(&self.bias_correction))?.0.into(),
            eps_inside_sqrt: self.eps_inside_sqrt,
            always_adapt: self.always_adapt,
            grad_averaging: self.grad_averaging,
        })
    }

    fn from_record(record: &GroupRecord) -> Result<Self> {
        let correction = BIAS_CORRECTIONS.iter().find(|(name, _)| *name == record.bias_correction);
        let mut config =
            Self::optax().lr(record.lr).weight_decay(record.weight_decay).max_grad_norm(record.max_grad_norm);
        config.betas = record.betas;
        config.eps = record.eps;
        config.clip_eps = record.clip_eps;
        config.min_trust = record.min_trust;
        config.max_trust = record.max_trust.unwrap_or(f64::INFINITY);
        config.bias_correction = correction.ok_or_else(|| unknown_correction(&record.bias_correction))?.1;
        config.eps_inside_sqrt = record.eps_inside_sqrt;
        config.always_adapt = record.always_adapt;
        config.grad_averaging = record.grad_averaging;
        Ok(config)
    }
}
