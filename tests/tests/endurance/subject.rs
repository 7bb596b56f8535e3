//! The device under test.

use kernary::backend::DeviceKind;
use kernary::policy::{self, Overrides};
use kernary::{Device, Result};

/// A stand-in's memory is the host's, so it gets little enough to be filled.
pub const SMALL_STAND_INS: [(&str, &str); 2] =
    [("HIP_STAND_IN_MEMORY_MIB", "128"), ("SYNAPSE_STAND_IN_MEMORY", "134217728")];

pub fn name() -> String {
    let name = std::env::var("KERNARY_DEVICE").unwrap_or_default().trim().to_ascii_lowercase();
    if name.is_empty() { "cpu".into() } else { name }
}

pub fn is_of(backend: &str) -> bool {
    name().split(':').next() == Some(backend)
}

/// An instance that has built nothing yet.
pub fn open() -> Result<Device> {
    policy::open_with(&name(), &Overrides::from_env()?)
}

pub fn is_emulated(device: &Device) -> bool {
    device.info().kind != DeviceKind::Hardware
}
