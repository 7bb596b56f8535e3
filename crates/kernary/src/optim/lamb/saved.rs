//! LAMB's state file. The records below are the stored format, so they do not follow changes to the API.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Lamb, Settings};
use crate::ops::{BiasCorrection, LambConfig};
use crate::optim::state_file::{self, StateFile};
use crate::{Error, Result};

const FORMAT: &str = "kernary.lamb";

const BIAS_CORRECTIONS: &[(&str, BiasCorrection)] = &[
    ("moments", BiasCorrection::Moments),
    ("step_size", BiasCorrection::StepSize),
    ("none", BiasCorrection::None),
];

impl Lamb {
    /// Writes the moments, master weights, step count and hyperparameters to a safetensors file, but not the
    /// parameters. Waits for the device. A file already at `path` is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.settings.check(self.params.device())?;
        let record = SettingsRecord {
            groups: self.settings.configs.iter().map(GroupRecord::of).collect::<Result<_>>()?,
            group_of_param: self.params.groups().of_param.clone(),
            loss_scale: self.settings.loss_scale,
            skip_non_finite: self.settings.skip_non_finite,
        };
        let masters = self.params.masters.named("master")?;
        let mut tensors = [self.steps.named("step")?, self.m.named("m")?, self.v.named("v")?].concat();
        tensors.extend(masters.into_iter().filter(|(_, master)| !master.layout().is_empty()));
        state_file::save(path.as_ref(), FORMAT, &record, &tensors)
    }

    /// Restores what [`save`](Self::save) wrote, hyperparameters included, from any device.
    ///
    /// The optimizer must have been made for the same shapes and groups, with the same parameters in 16 bits.
    /// If the file is unreadable, damaged or does not fit, the optimizer is unchanged.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (file, device) = (StateFile::open(path.as_ref(), FORMAT)?, self.params.device().clone());
        let record: SettingsRecord = file.settings()?;
        if let Some(difference) = self.difference_in_groups(&record) {
            return Err(file.error(difference));
        }
        let bad_settings = |error: Error| file.error(format_args!("has bad `settings`: {error}"));
        let configs = record.groups.iter().map(GroupRecord::config).collect::<Result<_>>();
        let settings = Settings {
            configs: configs.map_err(bad_settings)?,
            loss_scale: record.loss_scale,
            skip_non_finite: record.skip_non_finite,
        };
        settings.check(&device).map_err(bad_settings)?;

        let masters = self.params.masters.named_mut("master")?;
        let mut tensors = self.steps.named_mut("step")?;
        tensors.extend(self.m.named_mut("m")?.into_iter().chain(self.v.named_mut("v")?));
        tensors.extend(masters.into_iter().filter(|(_, master)| !master.layout().is_empty()));
        file.read_into(&device, tensors)?;
        self.settings = settings;
        Ok(())
    }

    fn difference_in_groups(&self, record: &SettingsRecord) -> Option<String> {
        let (saved, own) = (&record.group_of_param, self.params.groups());
        let counts =
            [("parameters", saved.len(), own.of_param.len()), ("groups", record.groups.len(), own.count)];
        if let Some((what, saved, own)) = counts.iter().find(|(_, saved, own)| saved != own) {
            return Some(format!("holds the state of {saved} {what}, but this optimizer has {own}"));
        }
        let (index, (saved, own)) = saved.iter().zip(&own.of_param).enumerate().find(|(_, (a, b))| a != b)?;
        Some(format!("has parameter {index} in group {saved}, but this optimizer has it in group {own}"))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingsRecord {
    groups: Vec<GroupRecord>,
    group_of_param: Vec<usize>,
    loss_scale: f64,
    skip_non_finite: bool,
}

/// JSON has no infinity, so a limit that is absent is `null`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupRecord {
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
    Error::invalid(super::OP, format!("`bias_correction` is {found:?}, but must be one of {names:?}"))
}

impl GroupRecord {
    fn of(config: &LambConfig) -> Result<Self> {
        let correction = BIAS_CORRECTIONS.iter().find(|(_, known)| *known == config.bias_correction);
        Ok(Self {
            lr: config.lr,
            betas: config.betas,
            eps: config.eps,
            weight_decay: config.weight_decay,
            max_grad_norm: config.max_grad_norm.filter(|limit| limit.is_finite()),
            clip_eps: config.clip_eps,
            min_trust: config.trust_bounds.0,
            max_trust: Some(config.trust_bounds.1).filter(|limit| limit.is_finite()),
            bias_correction: correction.ok_or_else(|| unknown_correction(&config.bias_correction))?.0.into(),
            eps_inside_sqrt: config.eps_inside_sqrt,
            always_adapt: config.always_adapt,
            grad_averaging: config.grad_averaging,
        })
    }

    fn config(&self) -> Result<LambConfig> {
        let correction = BIAS_CORRECTIONS.iter().find(|(name, _)| *name == self.bias_correction);
        let mut config =
            LambConfig::optax().lr(self.lr).weight_decay(self.weight_decay).max_grad_norm(self.max_grad_norm);
        config.betas = self.betas;
        config.eps = self.eps;
        config.clip_eps = self.clip_eps;
        config.trust_bounds = (self.min_trust, self.max_trust.unwrap_or(f64::INFINITY));
        config.bias_correction = correction.ok_or_else(|| unknown_correction(&self.bias_correction))?.1;
        config.eps_inside_sqrt = self.eps_inside_sqrt;
        config.always_adapt = self.always_adapt;
        config.grad_averaging = self.grad_averaging;
        Ok(config)
    }
}
