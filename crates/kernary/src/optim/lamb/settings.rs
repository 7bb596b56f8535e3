//! Everything about a step that the host decides.

use super::{Measured, OP};
use crate::ops::{self, LambConfig};
use crate::{DType, Device, Error, Input, Layout, Result};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings {
    pub configs: Vec<LambConfig>,
    pub loss_scale: f64,
    pub skip_non_finite: bool,
}

impl Settings {
    fn needs_norm(&self, config: &LambConfig) -> bool {
        self.skip_non_finite || config.max_grad_norm.is_some_and(|limit| limit != f64::INFINITY)
    }

    /// How to read the gradient norm, if a step computes it.
    pub fn measured(&self) -> Option<Measured> {
        let measured = Measured { loss_scale: self.loss_scale, skips: self.skip_non_finite };
        self.configs.iter().any(|config| self.needs_norm(config)).then_some(measured)
    }

    pub fn apply<'a>(&self, group: usize, call: ops::Lamb<'a>, grad_norm: Input<'a>) -> ops::Lamb<'a> {
        let config = &self.configs[group];
        let call = call.config(config).loss_scale(self.loss_scale).skip_non_finite(self.skip_non_finite);
        if self.needs_norm(config) { call.grad_norm(grad_norm) } else { call }
    }

    /// Puts each group's values to the op's own rules, in a query with no tensors.
    pub fn check(&self, device: &Device) -> Result<()> {
        let (step, norm) = (Layout::new(DType::I64, &[])?, Layout::new(DType::F32, &[])?);
        let none: [Layout; 0] = [];
        for group in 0..self.configs.len() {
            match device.query(self.apply(group, ops::Lamb::new(none, none, none, none, step), norm.into())) {
                Err(Error::Invalid { message, .. }) if self.configs.len() > 1 => {
                    return Err(Error::invalid(OP, format!("in group {group}, {message}")));
                }
                verdict => verdict.map(drop)?,
            }
        }
        Ok(())
    }
}
