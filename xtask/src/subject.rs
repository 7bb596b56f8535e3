//! A device under test, with the environment in which it appears.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::program::{Kind, Machine, Program};
use crate::stand_ins::{Configuration, Variables};

#[derive(Clone)]
pub struct Subject {
    device: String,
    variables: Variables,
}

impl Subject {
    pub fn new(device: &str) -> Self {
        Self { device: device.into(), variables: Variables::new() }
    }

    /// A wgpu adapter with WebGPU's default limits and no optional feature.
    pub fn baseline(device: &str) -> Self {
        Self { variables: [("KERNARY_WGPU_BASELINE", "1".into())].into(), ..Self::new(device) }
    }

    /// Builds the stand-in. A loader that rejected it would go on to a real library, so that is ruled out.
    pub fn stand_in(program: &Program, backend: &str, configuration: &Configuration) -> Result<Self> {
        let subject = Self { variables: configuration.stand_in.variables()?, ..Self::new(backend) };
        let machine: Machine =
            program.command().args(["devices", "--json"]).envs(&subject.variables).read_json()?;
        let found = machine.backend(backend)?;
        let is_selected = found.devices.first().is_some_and(|device| device.kind == Kind::StandIn);
        ensure!(is_selected, "{backend} did not open on {}: {}", configuration.name, found.errors.join("; "));
        Ok(subject)
    }

    /// A program with `args` and then this device's name.
    pub fn command(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).args(["--device", &self.device]).envs(&self.variables);
        command
    }
}
