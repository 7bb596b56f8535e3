//! AdamW.

use std::iter::empty;

use serde::{Deserialize, Serialize};

use super::rule::{Config, Rule};
use super::{Builder, Optimizer};
use crate::backend::OpDef;
use crate::ops::{self, AdamWConfig};
use crate::{Call, Input, Output, Result};

/// The AdamW optimizer, as PyTorch's. [`ops::AdamW`] gives the formula, and [`Optimizer`] the methods.
///
/// ```
/// use kernary::optim::{AdamW, AdamWConfig};
///
/// let dev = kernary::best()?;
/// let mut params = [dev.upload(&[3.0f32, 4.0], &[2])?];
/// let grads = [dev.upload(&[0.6f32, 0.8], &[2])?];
///
/// let mut adamw = AdamW::new(&dev, &params, AdamWConfig::default().lr(0.1))?;
/// adamw.step(&mut params, &grads)?;
/// assert!((dev.download::<f32>(&params[0])?[0] - 2.897).abs() < 1e-5);
/// # Ok::<(), kernary::Error>(())
/// ```
pub type AdamW = Optimizer<AdamWConfig>;

impl Builder<AdamWConfig> {
    /// Divides by the running maximum of the second moment, which is one more tensor of state.
    pub fn amsgrad(self, amsgrad: bool) -> Self {
        Self { amsgrad, ..self }
    }
}

/// JSON has no infinity, so a limit that is absent is `null`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GroupRecord {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    max_grad_norm: Option<f64>,
    maximize: bool,
}

impl Config for AdamWConfig {}

impl Rule for AdamWConfig {
    const OP: &'static OpDef = &ops::adamw::OP;

    type Record = GroupRecord;

    fn call<'a>(&self, step: Output<'a>) -> Call<'a> {
        let none = empty::<Output<'a>>;
        ops::AdamW::new(none(), empty::<Input<'a>>(), none(), none(), step).config(self).into()
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn clipping_norm(&self) -> Option<f64> {
        self.max_grad_norm
    }

    fn to_record(&self) -> Result<GroupRecord> {
        let Self { lr, betas, eps, weight_decay, maximize, .. } = *self;
        let max_grad_norm = self.max_grad_norm.filter(|limit| limit.is_finite());
        Ok(GroupRecord { lr, betas, eps, weight_decay, max_grad_norm, maximize })
    }

    fn from_record(record: &GroupRecord) -> Result<Self> {
        let mut config = Self::default().lr(record.lr).weight_decay(record.weight_decay);
        (config.betas, config.eps, config.maximize) = (record.betas, record.eps, record.maximize);
        Ok(config.max_grad_norm(record.max_grad_norm))
    }
}
