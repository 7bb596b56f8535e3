//! What a listing is of: a device, or a named target.

use anyhow::Result;
use kernary::{Device, Target};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// A device of this machine, such as `cpu` or `cuda:0`
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// An architecture that need not be present, such as `sm_90`; `kernary devices` lists them
    #[arg(long, value_name = "T")]
    target: Option<String>,
}

impl Subject {
    /// Opens it and calls `show` with its target, and with its device if it has one.
    pub fn show(&self, show: impl FnOnce(&Target, Option<&Device>) -> Result<()>) -> Result<()> {
        match &self.device.as_deref().map(kernary::open).transpose()? {
            Some(device) => show(device.target(), Some(device)),
            None => show(&kernary::target(self.target.as_deref().unwrap_or_default())?, None),
        }
    }
}
