//! What an optimizer puts in its state file. The record below is a stored format, so it does not follow the API.

use std::ops::Not;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Optimizer, Settings};
use crate::optim::rule::Config;
use crate::optim::state_file::{self, StateFile};
use crate::{Error, Result};

impl<C: Config> Optimizer<C> {
    fn format() -> String {
        format!("kernary.{}", C::OP.name())
    }

    /// Writes the moments, master weights, step count and hyperparameters to a safetensors file, but not the
    /// parameters. Waits for the device. A file already at `path` is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.settings.check(self.params.device(), self.params.is_pure_bf16())?;
        let record = SettingsRecord {
            groups: self.settings.configs.iter().map(C::to_record).collect::<Result<_>>()?,
            group_of_param: self.params.groups().of_param.clone(),
            loss_scale: self.settings.loss_scale,
            skip_non_finite: self.settings.skip_non_finite,
            amsgrad: self.max_v.is_some(),
            pure_bf16: self.params.is_pure_bf16(),
            stochastic_rounding: self.settings.rounding_seed,
        };
        let masters = self.params.masters.named("master")?;
        let mut tensors = [self.steps.named("step")?, self.m.named("m")?, self.v.named("v")?].concat();
        if let Some(max_v) = &self.max_v {
            tensors.extend(max_v.named("max_v")?);
        }
        tensors.extend(masters.into_iter().filter(|(_, master)| !master.layout().is_empty()));
        state_file::save(path.as_ref(), &Self::format(), &record, &tensors)
    }

    /// Restores what [`save`](Self::save) wrote, from any device, with the hyperparameters and rounding seed.
    ///
    /// The optimizer must have been made for the same shapes and groups, with the same parameters in 16 bits and
    /// the same choice of `pure_bf16` and `amsgrad`. If the file is unreadable, damaged or does not fit, the
    /// optimizer is unchanged.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (file, device) = (StateFile::open(path.as_ref(), &Self::format())?, self.params.device().clone());
        let record: SettingsRecord<C::Record> = file.settings()?;
        if let Some(difference) = self.difference(&record) {
            return Err(file.error(difference));
        }
        let bad_settings = |error: Error| file.error(format_args!("has bad `settings`: {error}"));
        let configs = record.groups.iter().map(C::from_record).collect::<Result<_>>();
        let settings = Settings {
            configs: configs.map_err(bad_settings)?,
            loss_scale: record.loss_scale,
            skip_non_finite: record.skip_non_finite,
            rounding_seed: record.stochastic_rounding,
        };
        settings.check(&device, record.pure_bf16).map_err(bad_settings)?;

        let masters = self.params.masters.named_mut("master")?;
        let mut tensors = self.steps.named_mut("step")?;
        tensors.extend(self.m.named_mut("m")?.into_iter().chain(self.v.named_mut("v")?));
        if let Some(max_v) = &mut self.max_v {
            tensors.extend(max_v.named_mut("max_v")?);
        }
        tensors.extend(masters.into_iter().filter(|(_, master)| !master.layout().is_empty()));
        file.read_into(&device, tensors)?;
        self.settings = settings;
        Ok(())
    }

    fn difference(&self, record: &SettingsRecord<C::Record>) -> Option<String> {
        let options = [
            ("pure_bf16", record.pure_bf16, self.params.is_pure_bf16()),
            ("amsgrad", record.amsgrad, self.max_v.is_some()),
        ];
        if let Some((option, saved, own)) = options.iter().find(|(_, saved, own)| saved != own) {
            return Some(format!(
                "was saved with `{option}` {saved}, but this optimizer was built with it {own}"
            ));
        }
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
struct SettingsRecord<G> {
    groups: Vec<G>,
    group_of_param: Vec<usize>,
    loss_scale: f64,
    skip_non_finite: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    amsgrad: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pure_bf16: bool,
    /// The seed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stochastic_rounding: Option<u64>,
}
