//! The choices that decide what state an optimizer allocates.

use super::{Optimizer, Settings};
use crate::optim::arena::Arena;
use crate::optim::names;
use crate::optim::params::Params;
use crate::optim::rule::Config;
use crate::{DType, Device, Layout, Result, View};

/// An [`Optimizer`] yet to be made, from [`Optimizer::builder`]. Every option is off at first.
///
/// ```
/// use kernary::optim::{AdamW, AdamWConfig};
///
/// let dev = kernary::best()?;
/// let weight = dev.upload(&[kernary::bf16::ONE; 4], &[4])?;
/// let builder = AdamW::builder(&[AdamWConfig::default()]).pure_bf16(true).stochastic_rounding(7);
/// assert!(builder.build(&dev, [(&weight, 0)])?.master_weight(0).is_none());
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it builds"]
pub struct Builder<C> {
    pub(in crate::optim) configs: Vec<C>,
    pub(in crate::optim) pure_bf16: bool,
    pub(in crate::optim) rounding_seed: Option<u64>,
    pub(in crate::optim) amsgrad: bool,
    pub(in crate::optim) names: Option<Vec<String>>,
}

impl<C: Config> Builder<C> {
    /// Updates bf16 parameters directly, with bf16 moments and no master weights: a third of the state.
    ///
    /// Other parameters keep their f32 state. Rounding to nearest drops any update below half a unit in the
    /// last place, so most training also needs [`stochastic_rounding`](Self::stochastic_rounding).
    /// Half a unit is 0.2% to 0.4% of the value, so at a `beta2` of 0.999 `v` would also never decay. Arithmetic
    /// is still in f32. At least one parameter must be in bf16.
    pub fn pure_bf16(self, pure_bf16: bool) -> Self {
        Self { pure_bf16, ..self }
    }

    /// Rounds pure bf16 parameters and moments up or down at random, without bias. One seed gives one result.
    ///
    /// The noise follows from the seed, the step and the element's place. So a seed always gives the same bits on one
    /// device, and data-parallel replicas that share it stay equal.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self { rounding_seed: Some(seed), ..self }
    }

    /// Names the parameters, in their order. A state file keeps the names, and loads by name into an optimizer that
    /// has them too, whatever its order.
    pub fn names(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Allocates the state. Each parameter comes with the index of its group.
    pub fn build<'a, P: Into<View<'a>>>(
        self,
        device: &Device,
        params: impl IntoIterator<Item = (P, usize)>,
    ) -> Result<Optimizer<C>> {
        let Self { configs, pure_bf16, rounding_seed, amsgrad, names } = self;
        let settings = Settings { configs, loss_scale: 1.0, skip_non_finite: false, rounding_seed };
        settings.check(device, pure_bf16)?;
        let params: Vec<_> = params.into_iter().map(|(param, group)| (param.into(), group)).collect();
        if let Some(names) = &names {
            names::check(C::OP.name(), names, params.len())?;
        }
        let params = Params::new(C::OP.name(), device, &params, settings.configs.len(), pure_bf16)?;
        let groups = &params.groups;
        Ok(Optimizer {
            m: params.new_state()?,
            v: params.new_state()?,
            max_v: amsgrad.then(|| params.new_state()).transpose()?,
            steps: Arena::zeros(device, groups.parts.iter().map(|_| (DType::I64, [1])))?,
            param_steps: Arena::zeros(device, params.layouts().iter().map(|_| (DType::I64, [1])))?,
            trust_ratios: device.zeros(Layout::new(DType::F32, &[params.layouts().len()])?)?,
            grad_norm: device.zeros(Layout::new(DType::F32, &[])?)?,
            measured: None,
            prepared: None,
            staging: vec![device.zeros(Layout::new(DType::U8, &[0])?)?],
            names,
            params,
            settings,
        })
    }
}
