//! Finding devices and targets by name, and picking one.

mod examiner;
mod registry;
#[cfg(test)]
mod tests;

use std::sync::Once;

use once_cell::sync::Lazy;

use crate::{Device, Error, Result, Target, backends};
use registry::Registry;

pub(crate) static REGISTRY: Lazy<Registry> = Lazy::new(|| Registry::new(backends::BUILT_IN));

/// The best device that works: one of CUDA, ROCm or Gaudi, else a hardware adapter of wgpu, else the CPU.
///
/// A software adapter or a stand-in is used only when it is named.
///
/// If `KERNARY_DEVICE` is set, this is the device it names or an error, never another device. Passing over a
/// GPU, for want of a driver or a compiler, logs a warning; with no logger it goes to stderr, once. A mistake
/// in the [`policy`](crate::policy) is an error.
///
/// ```
/// let dev = kernary::best()?;
/// assert_eq!(kernary::open(dev.name())?, dev);
/// # Ok::<(), kernary::Error>(())
/// ```
pub fn best() -> Result<Device> {
    REGISTRY.best(kernary_core::env::device().as_deref(), &mut warn)
}

/// The device with this name, such as `cpu`, `cuda` or `cuda:1`. A backend's name alone means its device 0.
///
/// The backends are `cuda`, `rocm`, `hpu`, `wgpu` and `cpu`. wgpu's adapters are numbered from the best down.
/// Case and surrounding spaces do not matter. Each device is opened once in a process, so tensors made
/// through different calls mix freely. It obeys the [`policy`](crate::policy) of the process.
///
/// ```
/// assert_eq!(kernary::open("cpu")?.name(), "cpu");
/// assert!(kernary::open("cpu:1").is_err());
/// # Ok::<(), kernary::Error>(())
/// ```
pub fn open(name: &str) -> Result<Device> {
    REGISTRY.open(name)
}

/// Every backend of this build in order of preference, with its devices or the reason it has none.
///
/// It opens each device, which on a GPU takes time and some memory. A Gaudi card is then held until the process ends.
///
/// ```
/// for probe in kernary::probe() {
///     probe.devices.iter().for_each(|device| println!("{device}"));
///     probe.errors.iter().for_each(|error| println!("{}: {error}", probe.backend));
/// }
/// ```
pub fn probe() -> Vec<Probe> {
    REGISTRY.probe()
}

/// The kernels of an architecture, which answer queries with no such device present.
///
/// `name` is one of [`target_names`], or any other architecture of NVIDIA from `sm_75` on or of AMD from `gfx900` on, such
/// as `sm_86` or `gfx1151`. Those have the multiprocessors of a typical card, unless a count follows, as in `sm_86/28`.
///
/// ```
/// use kernary::{DType, Layout, ops::Softmax};
///
/// let rows = Layout::new(DType::Bf16, &[8192, 4096])?;
/// for name in kernary::target_names() {
///     assert!(kernary::target(name)?.query(Softmax::new(rows, rows))?.kernel().is_some());
/// }
/// # Ok::<(), kernary::Error>(())
/// ```
pub fn target(name: &str) -> Result<Target> {
    REGISTRY.target(name)
}

/// The names of the usual [`target`]s, such as `sm_90` and `cpu`.
pub fn target_names() -> Vec<&'static str> {
    REGISTRY.target_names()
}

/// What [`probe`] found out about one backend.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The backend's name.
    pub backend: &'static str,
    /// The devices that opened.
    pub devices: Vec<Device>,
    /// Why the backend has no devices, or why some did not open. Never empty if `devices` is.
    pub errors: Vec<Error>,
    /// Whether the machine seems to have such an accelerator, usable or not.
    pub has_hardware: bool,
    /// Its part of [`target_names`].
    pub targets: &'static [&'static str],
}

fn warn(message: &str) {
    static ON_STDERR: Once = Once::new();
    if log::log_enabled!(log::Level::Warn) {
        log::warn!("{message}");
    } else {
        ON_STDERR.call_once(|| kernary_core::env::warn(message));
    }
}
