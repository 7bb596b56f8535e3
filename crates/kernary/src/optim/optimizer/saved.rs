//! What an optimizer puts in its state file. The record below is a stored format, so it does not follow the API.

use std::ops::{Not, Range};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Optimizer, Settings};
use crate::optim::names;
use crate::optim::rule::Config;
use crate::optim::state_file::{self, StateFile};
use crate::{Error, Layout, Result, View};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Step,
    ParamSteps,
    M,
    V,
    MaxV,
    Master,
}

/// A tensor of the file.
pub(super) struct Entry {
    kind: Kind,
    index: usize,
    /// Of the whole tensor, even if the optimizer holds only a run of it.
    pub layout: Layout,
}

impl Entry {
    /// The parameter whose shape it has.
    pub fn param(&self) -> Option<usize> {
        (![Kind::Step, Kind::ParamSteps].contains(&self.kind)).then_some(self.index)
    }

    /// In a file that has the optimizer's parameters at `positions`.
    fn described(&self, positions: impl Fn(usize) -> usize) -> (String, Layout) {
        let prefix = ["step", "steps", "m", "v", "max_v", "master"][self.kind as usize];
        let index = if self.kind == Kind::Step { self.index } else { positions(self.index) };
        (format!("{prefix}.{index}"), self.layout)
    }
}

/// What a file holds for an optimizer, read and checked.
pub(super) struct Saved<C> {
    pub settings: Settings<C>,
    tensors: Vec<(Entry, Vec<u8>)>,
}

impl<C> Saved<C> {
    pub fn step_count(&self) -> i64 {
        bytemuck::pod_read_unaligned(&self.tensors[0].1)
    }
}

impl<C: Config> Optimizer<C> {
    fn format() -> String {
        format!("kernary.{}", C::OP.name())
    }

    /// Writes the moments, master weights, step counts and hyperparameters to a safetensors file, but not the
    /// parameters. Waits for the device. A file already at `path` is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let entries = self.entries(self.params.layouts())?;
        let mut data = entries.iter().map(|entry| crate::tensor_file::bytes_of(self.tensor(entry)?));
        self.write(path.as_ref(), &entries, &mut data)
    }

    /// The tensors of the file for parameters of these shapes, with the step counts first.
    pub(super) fn entries(&self, params: &[Layout]) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for index in 0..self.params.groups.parts.len() {
            entries.push(Entry { kind: Kind::Step, index, layout: self.steps.view(index)?.layout() });
        }
        for index in 0..params.len() {
            entries.push(Entry {
                kind: Kind::ParamSteps,
                index,
                layout: self.param_steps.view(index)?.layout(),
            });
        }
        for kind in [Kind::M, Kind::V, Kind::MaxV, Kind::Master] {
            for (index, param) in params.iter().enumerate() {
                let is_kept = match kind {
                    Kind::MaxV => self.max_v.is_some(),
                    Kind::Master => self.params.master(index).is_some() && !param.is_empty(),
                    _ => true,
                };
                if is_kept {
                    let layout = Layout::new(self.m.view(index)?.layout().dtype(), param.shape())?;
                    entries.push(Entry { kind, index, layout });
                }
            }
        }
        Ok(entries)
    }

    pub(super) fn tensor(&self, entry: &Entry) -> Result<View<'_>> {
        let arena = match entry.kind {
            Kind::Step => &self.steps,
            Kind::ParamSteps => &self.param_steps,
            Kind::M => &self.m,
            Kind::V => &self.v,
            Kind::MaxV => self.max_v.as_ref().expect("only AMSGrad has these entries"),
            Kind::Master => &self.params.masters,
        };
        arena.view(entry.index)
    }

    /// Writes the settings, and an item of `data` for each of `entries`.
    pub(super) fn write(
        &self,
        path: &Path,
        entries: &[Entry],
        data: &mut dyn Iterator<Item = Result<Vec<u8>>>,
    ) -> Result<()> {
        self.settings.check(self.params.device(), self.params.is_pure_bf16())?;
        let record = SettingsRecord {
            groups: self.settings.configs.iter().map(C::to_record).collect::<Result<_>>()?,
            group_of_param: self.params.groups.of_params(),
            loss_scale: self.settings.loss_scale,
            skip_non_finite: self.settings.skip_non_finite,
            amsgrad: self.max_v.is_some(),
            pure_bf16: self.params.is_pure_bf16(),
            stochastic_rounding: self.settings.rounding_seed,
            names: self.names.clone(),
        };
        let tensors: Vec<_> = entries.iter().map(|entry| entry.described(|index| index)).collect();
        state_file::save(path, &Self::format(), &record, &tensors, data)
    }

    /// Restores what [`save`](Self::save) wrote, from any device, with the hyperparameters and rounding seed. If the
    /// file has no seed, the optimizer keeps its own.
    ///
    /// The optimizer must have been made for the same shapes and groups, with the same parameters in 16 bits and
    /// the same choice of `pure_bf16` and `amsgrad`. If both have [names](super::Builder::names), parameters are
    /// matched by those, and otherwise by their order. If the file is unreadable, damaged or does not fit, the
    /// optimizer is unchanged.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let params = self.params.layouts();
        let saved = self.read(path.as_ref(), params, |index| 0..params[index].len())?;
        self.restore(saved)
    }

    /// Reads a file for parameters of these shapes, and keeps the elements that `run` gives for each.
    pub(super) fn read(
        &self,
        path: &Path,
        params: &[Layout],
        run: impl Fn(usize) -> Range<usize>,
    ) -> Result<Saved<C>> {
        let file = StateFile::open(path, &Self::format())?;
        let record: SettingsRecord<C::Record> = file.settings()?;
        let positions = self.positions_in(&record).map_err(|difference| file.error(difference))?;
        let bad_settings = |error: Error| file.error(format_args!("has bad `settings`: {error}"));
        let configs = record.groups.iter().map(C::from_record).collect::<Result<_>>();
        let settings = Settings {
            configs: configs.map_err(bad_settings)?,
            loss_scale: record.loss_scale,
            skip_non_finite: record.skip_non_finite,
            // Without it, bf16 may stall.
            rounding_seed: record.stochastic_rounding.or(self.settings.rounding_seed),
        };
        settings.check(self.params.device(), record.pure_bf16).map_err(bad_settings)?;

        // In version 1, every parameter had the optimizer's count.
        let (shared, entries): (Vec<_>, Vec<_>) = self
            .entries(params)?
            .into_iter()
            .partition(|entry| file.version == 1 && entry.kind == Kind::ParamSteps);
        let tensors: Vec<_> = entries.iter().map(|entry| entry.described(|index| positions[index])).collect();
        let data = file.read(&tensors, entries.iter().map(|entry| entry.param().map_or(0..1, &run)))?;
        let shared: Vec<_> = shared.into_iter().map(|entry| (entry, data[0].clone())).collect();
        Ok(Saved { settings, tensors: entries.into_iter().zip(data).chain(shared).collect() })
    }

    pub(super) fn restore(&mut self, Saved { settings, tensors }: Saved<C>) -> Result<()> {
        let device = self.params.device().clone();
        for (entry, bytes) in tensors {
            let arena = match entry.kind {
                Kind::Step => &mut self.steps,
                Kind::ParamSteps => &mut self.param_steps,
                Kind::M => &mut self.m,
                Kind::V => &mut self.v,
                Kind::MaxV => self.max_v.as_mut().expect("only AMSGrad has these entries"),
                Kind::Master => &mut self.params.masters,
            };
            let tensor = arena.view_mut(entry.index)?;
            let as_bytes = crate::tensor_file::as_bytes(tensor.layout())?;
            device.write(tensor.reinterpret(0, as_bytes)?, &bytes)?;
        }
        self.settings = settings;
        Ok(())
    }

    /// Where the file has each of the optimizer's parameters, or how the two differ.
    fn positions_in(&self, record: &SettingsRecord<C::Record>) -> Result<Vec<usize>, String> {
        let options = [
            ("pure_bf16", record.pure_bf16, self.params.is_pure_bf16()),
            ("amsgrad", record.amsgrad, self.max_v.is_some()),
        ];
        if let Some((option, saved, own)) = options.iter().find(|(_, saved, own)| saved != own) {
            return Err(format!(
                "was saved with `{option}` {saved}, but this optimizer was built with it {own}"
            ));
        }
        let (saved, own) = (&record.group_of_param, self.params.groups.of_params());
        let counts = [
            ("parameters", saved.len(), own.len()),
            ("groups", record.groups.len(), self.params.groups.count),
        ];
        if let Some((what, saved, own)) = counts.iter().find(|(_, saved, own)| saved != own) {
            return Err(format!("holds the state of {saved} {what}, but this optimizer has {own}"));
        }
        let positions = match (&record.names, &self.names) {
            (Some(names), _) if names.len() != saved.len() => {
                return Err(format!(
                    "is damaged: it has {} names for {} parameters",
                    names.len(),
                    saved.len()
                ));
            }
            (Some(saved), Some(own)) => names::find(saved, own)?,
            _ => (0..saved.len()).collect(),
        };
        let groups = positions.iter().map(|&position| saved[position]).zip(own);
        match groups.enumerate().find(|(_, (saved, own))| saved != own) {
            Some((index, (saved, own))) => {
                let name =
                    self.names.as_ref().map_or(index.to_string(), |names| format!("{:?}", names[index]));
                Err(format!(
                    "has parameter {name} in group {saved}, but this optimizer has it in group {own}"
                ))
            }
            None => Ok(positions),
        }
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    names: Option<Vec<String>>,
}
