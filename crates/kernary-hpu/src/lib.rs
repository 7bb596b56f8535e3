//! The Intel Gaudi backend of kernary.
//!
//! It builds with no SDK, and finds Synapse at run time. Each op is a graph of Intel's stock kernels, which
//! Synapse compiles into a recipe on the first use of a shape. Recipes are cached in memory and on disk.
//!
//! It is written against the Synapse 1.21 headers and has run on a stand-in, not yet on Gaudi hardware.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.

mod accelerator;
mod card;
mod compiler;
mod configuration;
mod faults;
mod generation;
mod graph;
mod launch;
mod memory;
mod ops;
mod policy;
mod program;
mod queue;
mod recipe;
mod stream;
mod synapse;
#[cfg(test)]
mod vendor_kernels;

use generation::Generation;
#[doc(hidden)]
pub use generation::TARGETS;
use kernary_core::policy::Overrides;
use kernary_core::{Device, Error, Result, Target};

/// How many cards Synapse offers, which is at least one, or why there is none. None is acquired.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    card::modules(synapse::get()?).map(|modules| modules.len())
}

/// Whether the machine seems to have a Gaudi card that is meant to be used, whether or not it can be.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    card::hardware_present()
}

/// Opens a new instance of a device, with its own queue, under the policy that `KERNARY_POLICY` names.
///
/// Synapse gives a process one card at a time. Instances of that one share it, and another can be opened once
/// they and their tensors are gone.
#[doc(hidden)]
pub fn open(index: usize) -> Result<Device> {
    open_with(index, &Overrides::from_env()?)
}

/// As [`open`], with these overrides instead.
#[doc(hidden)]
pub fn open_with(index: usize, overrides: &Overrides) -> Result<Device> {
    accelerator::Gaudi::open(index, overrides).map(Device::new)
}

/// The kernels of one of [`TARGETS`], with no card present. Compiling them needs Synapse, and a query does not.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    let generation = Generation::named(name).ok_or_else(|| {
        Error::invalid("target", format!("`name` is {name:?}, but must be one of {TARGETS:?}"))
    })?;
    ops::target(name, generation, None, overrides)
}
