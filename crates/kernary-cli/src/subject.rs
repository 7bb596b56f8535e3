//! What a listing is of: a device, or a named target.

use anyhow::Result;
use kernary::{Device, Target};

#[derive(clap::Args)]
pub struct ListingArgs {
    #[command(flatten)]
    subject: Subject,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Subject {
    /// A device of this machine, such as `cpu` or `cuda:0`
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// An architecture that need not be present, such as `sm_90`; `kernary devices` lists them
    #[arg(long, value_name = "T")]
    target: Option<String>,
}

impl ListingArgs {
    /// Opens the subject and calls `show` with its target, its device if it has one, and whether to print JSON.
    pub fn run<T>(&self, show: impl FnOnce(&Target, Option<&Device>, bool) -> Result<T>) -> Result<T> {
        let Subject { device, target } = &self.subject;
        match &device.as_deref().map(kernary::open).transpose()? {
            Some(device) => show(device.target(), Some(device), self.json),
            None => show(&kernary::target(target.as_deref().unwrap_or_default())?, None, self.json),
        }
    }
}
