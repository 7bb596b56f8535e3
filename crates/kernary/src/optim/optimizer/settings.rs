//! Everything about a step that the host decides.

use super::Measured;
use crate::optim::rule::Config;
use crate::optim::step::{Hyperparameters, with_norm};
use crate::{Call, DType, Device, Error, Layout, Output, Result, View};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings<C> {
    pub configs: Vec<C>,
    pub loss_scale: f64,
    pub skip_non_finite: bool,
    /// The seed, if bf16 state is rounded stochastically.
    pub rounding_seed: Option<u64>,
}

/// The settings as one step applies them.
pub(super) struct Applied<'a, C> {
    pub settings: &'a Settings<C>,
    /// The gradients are a sum over this many ranks.
    pub ranks: usize,
    pub lr_factor: Option<View<'a>>,
}

impl<C: Config> Hyperparameters for Applied<'_, C> {
    fn call<'a>(&'a self, group: usize, step: Output<'a>) -> Result<Call<'a>> {
        let (slots, settings) = (C::slots(), self.settings);
        let call = (settings.configs[group].call(step))
            .scalar(slots.loss_scale, settings.loss_scale * self.ranks as f64)
            .integer(slots.skip_non_finite, settings.skip_non_finite.into());
        Ok(self.lr_factor.into_iter().fold(call, |call, factor| call.input(slots.lr_factor, factor)))
    }

    fn rounding_seed(&self, _: usize) -> Option<u64> {
        self.settings.rounding_seed
    }
}

impl<C: Config> Settings<C> {
    /// How to read the norm of gradients that are a sum over `ranks`, if a step computes it.
    pub fn measured(&self, ranks: usize) -> Option<Measured> {
        let clips = |config: &C| config.clipping_norm().is_some_and(|limit| limit != f64::INFINITY);
        let measured = Measured { loss_scale: self.loss_scale * ranks as f64, skips: self.skip_non_finite };
        (self.skip_non_finite || self.configs.iter().any(clips)).then_some(measured)
    }

    /// Puts each group's values to the op's own rules, in a query with no tensors.
    pub fn check(&self, device: &Device, pure_bf16: bool) -> Result<()> {
        let op = C::OP.name();
        if self.rounding_seed.is_some() && !pure_bf16 {
            return Err(Error::invalid(op, "`stochastic_rounding` is set, but needs `pure_bf16`"));
        }
        let (step, norm) = (Layout::new(DType::I64, &[])?, Layout::new(DType::F32, &[])?);
        let applied = Applied { settings: self, ranks: 1, lr_factor: None };
        for group in 0..self.configs.len() {
            match device.query(with_norm(applied.call(group, step.into())?, norm.into())) {
                Err(Error::Invalid { message, .. }) if self.configs.len() > 1 => {
                    return Err(Error::invalid(op, format!("in group {group}, {message}")));
                }
                verdict => verdict.map(drop)?,
            }
        }
        Ok(())
    }
}
