//! A table of backends, and the devices opened from it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use once_cell::sync::OnceCell;

use super::Probe;
use super::examiner::OnDevice;
use crate::backend::DeviceKind;
use crate::backends::{Backend, FEATURES, PREFIXES};
use crate::policy::Overrides;
use crate::{Device, Error, Result, Target};

const ONLY_WHEN_NAMED: &str = "is not hardware, so it is used only when named";

/// A backend's name and a device's index.
type Key = (&'static str, usize);

pub(crate) struct Registry {
    backends: &'static [Backend],
    /// Fixed before the first device is opened, since every caller shares that.
    overrides: OnceCell<Overrides>,
    /// A cell for each device, so that opening one never waits for another.
    opened: Mutex<HashMap<Key, Arc<OnceCell<Device>>>>,
}

impl Registry {
    pub(super) fn new(backends: &'static [Backend]) -> Self {
        Self { backends, overrides: OnceCell::new(), opened: Mutex::default() }
    }

    pub fn install(&self, overrides: Overrides) -> Result<()> {
        self.check(&overrides)?;
        self.overrides.set(overrides).map_err(|_| {
            let message = "the policy of this process is already fixed; `install` must come once, before any \
                           device or target is asked for. `open_with` makes a separate device";
            Error::invalid("policy", message)
        })
    }

    pub fn overrides(&self) -> Result<&Overrides> {
        self.overrides.get_or_try_init(|| {
            let overrides = Overrides::from_env()?;
            self.check(&overrides).map(|()| overrides)
        })
    }

    /// Checks every section, so that a mistake shows on the machine where the file is written.
    fn check(&self, overrides: &Overrides) -> Result<()> {
        overrides.require_backends_among(FEATURES)?;
        for backend in self.backends.iter().filter(|backend| overrides.has_section(backend.name)) {
            // Not every architecture has every kernel, so it is enough to suit one.
            let verdicts = backend.targets.iter().map(|name| (backend.target)(name, overrides).map(drop));
            verdicts.reduce(Result::or).transpose()?;
        }
        Ok(())
    }

    pub fn open(&self, name: &str) -> Result<Device> {
        self.open_as(name, "`name`")
    }

    pub fn open_with(&self, name: &str, overrides: &Overrides) -> Result<Device> {
        self.check(overrides)?;
        let (backend, index) = self.find(name, "`name`")?;
        open_instance(backend, index, overrides)
    }

    fn open_as(&self, name: &str, source: &str) -> Result<Device> {
        let (backend, index) = self.find(name, source)?;
        self.device(backend, index)
    }

    /// `None` for a name that no build has.
    fn backend(&self, name: &str) -> Result<Option<&Backend>> {
        match self.backends.iter().find(|backend| backend.name == name) {
            None if FEATURES.contains(&name) => {
                Err(Error::unavailable(name, format!("kernary was built without its `{name}` feature")))
            }
            backend => Ok(backend),
        }
    }

    /// `source` says where the name came from.
    fn find(&self, name: &str, source: &str) -> Result<(&Backend, usize)> {
        let typed = name.to_ascii_lowercase();
        let (prefix, index) = typed.split_once(':').unwrap_or((&typed, "0"));
        let prefix = prefix.trim();
        let backend = self.backend(prefix)?;
        let (Some(backend), Ok(index)) = (backend, index.trim().parse::<usize>()) else {
            let names: Vec<_> = self.backends.iter().map(|backend| backend.name).collect();
            let message = format!(
                "{source} is {name:?}, but must be one of {names:?}, alone or with a colon and a device's index"
            );
            return Err(Error::invalid("open", message));
        };
        let count = (backend.device_count)()?;
        if index >= count {
            let names: Vec<_> = (0..count).map(|index| format!("{prefix}:{index}")).collect();
            let reason = format!("this machine has only {}", names.join(", "));
            return Err(Error::unavailable(format!("{prefix}:{index}"), reason));
        }
        Ok((backend, index))
    }

    /// A failure is not remembered, since it may pass: another process may be holding all the memory.
    fn device(&self, backend: &Backend, index: usize) -> Result<Device> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = Arc::clone(opened.entry((backend.name, index)).or_default());
        drop(opened);
        cell.get_or_try_init(|| open_instance(backend, index, self.overrides()?)).cloned()
    }

    pub fn best(&self, forced: Option<&str>, warn: &mut dyn FnMut(&str)) -> Result<Device> {
        if let Some(name) = forced {
            return self.open_as(name, "KERNARY_DEVICE").map_err(|error| match error {
                Error::Invalid { .. } | Error::File { .. } => error,
                _ => Error::unavailable(format!("KERNARY_DEVICE={}", name.trim()), error.to_string()),
            });
        }
        let (mut reasons, mut passed_over) = (Vec::new(), Vec::new());
        for backend in self.backends {
            for index in indices(backend) {
                if let Some(index) = index.as_ref().ok().filter(|&&index| (backend.is_software)(index)) {
                    reasons.push(format!("{}:{index} {ONLY_WHEN_NAMED}", backend.name));
                    continue;
                }
                let (reason, is_hardware) = match index.and_then(|index| self.device(backend, index)) {
                    // A mistake in the policy, which must not quietly cost the user this device.
                    Err(error @ (Error::Invalid { .. } | Error::File { .. })) => return Err(error),
                    Err(error) => (error.to_string(), (backend.hardware_present)()),
                    Ok(device) if device.info().kind != DeviceKind::Hardware => {
                        (format!("{device} {ONLY_WHEN_NAMED}"), false)
                    }
                    Ok(device) => match &device.info().handicap {
                        Some(handicap) => (format!("{device}: {handicap}"), true),
                        None => {
                            if !passed_over.is_empty() {
                                let (name, why) = (device.name(), passed_over.join("; "));
                                warn(&format!(
                                    "kernary is using {name} and passing over an accelerator: {why} \
                                     (KERNARY_DEVICE={name} silences this)"
                                ));
                            }
                            return Ok(device);
                        }
                    },
                };
                log::debug!("{reason}");
                passed_over.extend(is_hardware.then(|| reason.clone()));
                reasons.push(reason);
            }
        }
        let left_out = Vec::from_iter(FEATURES.iter().filter(|name| self.backend(name).is_err()));
        if !left_out.is_empty() {
            reasons.push(format!("kernary was built without the features {left_out:?}"));
        }
        Err(Error::unavailable("every device", reasons.join("; ")))
    }

    pub fn probe(&self) -> Vec<Probe> {
        let probe = |backend: &Backend| {
            let Backend { name, targets, .. } = *backend;
            let has_hardware = (backend.hardware_present)();
            let mut probe =
                Probe { backend: name, devices: Vec::new(), errors: Vec::new(), has_hardware, targets };
            for index in indices(backend) {
                match index.and_then(|index| self.device(backend, index)) {
                    Ok(device) => probe.devices.push(device),
                    Err(error) => probe.errors.push(error),
                }
            }
            probe
        };
        self.backends.iter().map(probe).collect()
    }

    pub fn target(&self, name: &str) -> Result<Target> {
        self.target_with(name, self.overrides()?)
    }

    pub fn target_with(&self, name: &str, overrides: &Overrides) -> Result<Target> {
        self.check(overrides)?;
        let plain = |name: &str| {
            let (architecture, rest) = name.split_at(name.find('/').unwrap_or(name.len()));
            architecture.trim().to_ascii_lowercase().replace(['_', '-', ' '], "") + &rest.replace(' ', "")
        };
        let typed = plain(name);
        for backend in self.backends {
            if let Some(known) = backend.targets.iter().find(|known| plain(known) == typed) {
                return (backend.target)(known, overrides);
            }
        }
        let feature =
            PREFIXES.iter().find(|(prefix, _)| typed.starts_with(prefix)).map(|&(_, feature)| feature);
        match self.backend(feature.unwrap_or(&typed))? {
            Some(backend) if feature.is_some() => (backend.target)(&typed, overrides),
            _ => {
                let needed = format!("an architecture such as {:?}", self.target_names());
                Err(Error::invalid("target", format!("`name` is {name:?}, but must be {needed}")))
            }
        }
    }

    pub fn target_names(&self) -> Vec<&'static str> {
        self.backends.iter().flat_map(|backend| backend.targets).copied().collect()
    }
}

fn open_instance(backend: &Backend, index: usize, overrides: &Overrides) -> Result<Device> {
    crate::bundle::load_from_env()?;
    let (open, device) = (backend.open, (backend.open)(index, overrides)?);
    let (target, overrides) = (device.target(), overrides.clone());
    if target.policy().checks_on_first_use(target.evidence()) {
        target.put_on_probation(OnDevice::new(&device, move || open(index, &overrides)));
    }
    kernary_core::env::record().map_or(Ok(()), |path| target.record_in(&path))?;
    Ok(device)
}

/// The index of each device of `backend`, or the one reason that it has none.
fn indices(backend: &Backend) -> Vec<Result<usize>> {
    (backend.device_count)().map_or_else(|error| vec![Err(error)], |count| (0..count).map(Ok).collect())
}
