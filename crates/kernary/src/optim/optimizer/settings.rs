//! Everything about a step that the host decides.

use super::Measured;
use crate::optim::groups::Part;
use crate::optim::rule::{Config, Required};
use crate::{Call, DType, Device, Error, Input, Layout, Result};

/// Odd, so that no two groups share a seed, and large, so that neither do those of runs with nearby seeds.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings<C> {
    pub configs: Vec<C>,
    pub loss_scale: f64,
    pub skip_non_finite: bool,
    /// The seed, if bf16 state is rounded stochastically.
    pub rounding_seed: Option<u64>,
}

impl<C: Config> Settings<C> {
    fn needs_norm(&self, config: &C) -> bool {
        self.skip_non_finite || config.clipping_norm().is_some_and(|limit| limit != f64::INFINITY)
    }

    /// How to read the gradient norm, if a step computes it.
    pub fn measured(&self) -> Option<Measured> {
        let measured = Measured { loss_scale: self.loss_scale, skips: self.skip_non_finite };
        self.configs.iter().any(|config| self.needs_norm(config)).then_some(measured)
    }

    /// For one of `ranks`, whose gradients are a sum over them all, and whose shards need noise of their own.
    pub fn for_rank(&self, rank: usize, ranks: usize) -> Self {
        let earlier_seeds = SEED_STRIDE.wrapping_mul((rank * self.configs.len()) as u64);
        let rounding_seed = self.rounding_seed.map(|seed| seed.wrapping_add(earlier_seeds));
        Self { loss_scale: self.loss_scale * ranks as f64, rounding_seed, ..self.clone() }
    }

    pub fn call<'a>(&self, part: Part, required: Required<'a>, grad_norm: Input<'a>) -> Call<'a> {
        let config = &self.configs[part.group];
        let mut call = (config.call(required).scalar(C::slot("loss_scale"), self.loss_scale))
            .integer(C::slot("skip_non_finite"), self.skip_non_finite.into());
        if let Some(seed) = self.rounding_seed.filter(|_| part.dtype == DType::Bf16) {
            // The op tells tensors apart only within its own list.
            let seed = seed.wrapping_add(SEED_STRIDE.wrapping_mul(part.group as u64));
            call = call.integer(C::slot("stochastic_rounding"), 1).integer(C::slot("seed"), seed as i64);
        }
        if self.needs_norm(config) { call.input(C::slot("grad_norm"), grad_norm) } else { call }
    }

    /// Puts each group's values to the op's own rules, in a query with no tensors.
    pub fn check(&self, device: &Device, pure_bf16: bool) -> Result<()> {
        let op = C::OP.name();
        if self.rounding_seed.is_some() && !pure_bf16 {
            return Err(Error::invalid(op, "`stochastic_rounding` is set, but needs `pure_bf16`"));
        }
        let (step, norm) = (Layout::new(DType::I64, &[])?, Layout::new(DType::F32, &[])?);
        for group in 0..self.configs.len() {
            let none = Required { params: vec![], grads: vec![], m: vec![], v: vec![], step: step.into() };
            match device.query(self.call(Part { group, dtype: DType::F32 }, none, norm.into())) {
                Err(Error::Invalid { message, .. }) if self.configs.len() > 1 => {
                    return Err(Error::invalid(op, format!("in group {group}, {message}")));
                }
                verdict => verdict.map(drop)?,
            }
        }
        Ok(())
    }
}
