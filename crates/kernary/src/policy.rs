//! The choices that tune each backend: compiler flags, threads, kernels and the gradient collective.
//!
//! Every [`Target`] has a [`Policy`], which is its backend's defaults with the user's [`Overrides`]. A process has
//! one set of those, which [`best`](crate::best), [`open`](crate::open) and [`target`](crate::target()) obey: the
//! file that `KERNARY_POLICY` names, or what [`install`] was given. [`open_with`] makes a device with others.
//!
//! ```
//! use kernary::policy::{self, Origin, Overrides};
//!
//! let overrides = Overrides::new().set("cpu", "threads", 1).set("cuda", "forbid", ["gemm/cublaslt"]);
//! let cpu = policy::open_with("cpu", &overrides)?;
//! let threads = cpu.target().policy().get("threads").unwrap();
//! assert_eq!((threads.value().as_count(), threads.origin()), (Some(1), &Origin::Program));
//! # Ok::<(), kernary::Error>(())
//! ```

pub use kernary_core::policy::{GradientCollective, Origin, Overrides, Policy, Setting, Value};

use crate::devices::REGISTRY;
use crate::{Device, Result, Target};

/// Makes these the overrides of the process, in place of those of `KERNARY_POLICY`.
///
/// Devices are shared and a policy never changes, so this fails once a device or a target has been asked for.
/// To add to the user's file, start from [`Overrides::from_env`].
///
/// ```
/// use kernary::policy::{self, Overrides};
///
/// policy::install(Overrides::from_env()?.set("cpu", "bucket_bytes", 1 << 20))?;
/// assert_eq!(kernary::open("cpu")?.target().policy().bucket_bytes(), 1 << 20);
/// # Ok::<(), kernary::Error>(())
/// ```
pub fn install(overrides: Overrides) -> Result<()> {
    REGISTRY.install(overrides)
}

/// The overrides of the process. They are fixed from now on.
pub fn installed() -> Result<&'static Overrides> {
    REGISTRY.overrides()
}

/// A new instance of a device, with only these overrides.
///
/// It has its own queue and kernels, and its tensors do not mix with those of any other instance.
pub fn open_with(name: &str, overrides: &Overrides) -> Result<Device> {
    REGISTRY.open_with(name, overrides)
}

/// A named target with only these overrides.
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    REGISTRY.target_with(name, overrides)
}
