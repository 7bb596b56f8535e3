//! The table of backends. A new one is a row here and a feature in the manifest.

use crate::{Device, Result, Target};

/// How to find and open the devices of one backend.
pub(crate) struct Backend {
    /// The name of the backend and of its feature.
    pub name: &'static str,
    /// How many devices there are (at least one), or why there is none.
    pub device_count: fn() -> Result<usize>,
    /// Whether the machine seems to have this backend's accelerator, usable or not.
    pub hardware_present: fn() -> bool,
    /// Opens a new instance of a device.
    pub open: fn(usize) -> Result<Device>,
    /// The names that `target` takes.
    pub targets: &'static [&'static str],
    pub target: fn(&str) -> Result<Target>,
}

/// In order of preference.
pub(crate) static BUILT_IN: &[Backend] = &[
    #[cfg(feature = "cuda")]
    Backend {
        name: "cuda",
        device_count: kernary_cuda::device_count,
        hardware_present: kernary_cuda::hardware_present,
        open: kernary_cuda::open,
        targets: kernary_cuda::TARGETS,
        target: kernary_cuda::target,
    },
    #[cfg(feature = "cpu")]
    Backend {
        name: "cpu",
        device_count: || Ok(1),
        hardware_present: || false,
        open: |_| kernary_cpu::open(),
        targets: &["cpu"],
        target: |_| Ok(kernary_cpu::target()),
    },
];

/// Every backend's feature, on or off, so that asking for one that is off gets the right advice.
pub(crate) const FEATURES: &[&str] = &["cuda", "cpu"];
