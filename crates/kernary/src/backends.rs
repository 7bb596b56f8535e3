//! The table of backends. A new one is a row here and a feature in the manifest.

use crate::policy::Overrides;
use crate::{Device, Result, Target};

/// How to find and open the devices of one backend.
pub(crate) struct Backend {
    /// The name of the backend and of its feature.
    pub name: &'static str,
    /// How many devices there are (at least one), or why there is none.
    pub device_count: fn() -> Result<usize>,
    /// Whether the machine seems to have this backend's accelerator, usable or not.
    pub hardware_present: fn() -> bool,
    /// Whether a device is known to run on the CPU, so that `best` need not open it to pass it over.
    pub is_software: fn(usize) -> bool,
    /// Opens a new instance of a device.
    pub open: fn(usize, &Overrides) -> Result<Device>,
    /// The architectures that are listed. `target` may take their relatives too.
    pub targets: &'static [&'static str],
    pub target: fn(&str, &Overrides) -> Result<Target>,
}

/// The row of a crate that has the usual items.
#[allow(unused_macros, reason = "every backend is optional")]
macro_rules! backend {
    ($name:literal, $krate:ident) => {
        Backend {
            name: $name,
            device_count: $krate::device_count,
            hardware_present: $krate::hardware_present,
            is_software: |_| false,
            open: $krate::open_with,
            targets: $krate::TARGETS,
            target: $krate::target_with,
        }
    };
}

/// In order of preference: a vendor's own stack, then any graphics driver, then the CPU.
pub(crate) static BUILT_IN: &[Backend] = &[
    #[cfg(feature = "cuda")]
    backend!("cuda", kernary_cuda),
    #[cfg(feature = "rocm")]
    backend!("rocm", kernary_rocm),
    #[cfg(feature = "hpu")]
    backend!("hpu", kernary_hpu),
    #[cfg(feature = "wgpu")]
    Backend { is_software: kernary_wgpu::is_software, ..backend!("wgpu", kernary_wgpu) },
    #[cfg(feature = "cpu")]
    Backend {
        name: "cpu",
        device_count: || Ok(1),
        hardware_present: || false,
        is_software: |_| false,
        open: |_, overrides| kernary_cpu::open_with(overrides),
        targets: &["cpu"],
        target: |_, overrides| kernary_cpu::target_with(overrides),
    },
];

/// Every backend's feature, on or off, so that asking for one that is off gets the right advice.
pub(crate) const FEATURES: &[&str] = &["cuda", "rocm", "hpu", "wgpu", "cpu"];

/// How the names of each accelerator's architectures start, and its feature.
pub(crate) const PREFIXES: &[(&str, &str)] =
    &[("sm", "cuda"), ("gfx", "rocm"), ("gaudi", "hpu"), ("webgpu", "wgpu")];
