//! The wgpu backend of kernary: every op in WGSL, on any Vulkan, Metal or DX12 adapter.
//!
//! A kernel is a recipe of dispatches, chosen from the adapter's limits alone. Launches gather in a batch, which is
//! submitted at the next wait, or sooner when it is full or old.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.

mod accelerator;
mod adapters;
mod capabilities;
mod dispatch;
mod launch;
mod matrix;
mod ops;
mod params;
mod recipe;
mod runtime;
mod shader;
mod shared;
mod spans;
mod teams;
#[cfg(test)]
mod tests;
mod tiles;

/// The files of `kernels/wgsl`.
mod wgsl {
    include!(concat!(env!("OUT_DIR"), "/wgsl.rs"));
}

use capabilities::Capabilities;
use kernary_core::backend::Profile;
use kernary_core::policy::Overrides;
use kernary_core::{Device, Error, Evidence, Result, Target};
use recipe::{Builder, Gpu};
pub use shared::SharedDevice;
pub use wgpu;

/// The names that [`target`] takes. `webgpu` has WebGPU's default limits and no optional feature.
#[doc(hidden)]
pub const TARGETS: &[&str] = &["webgpu"];

/// How many adapters there are, which is at least one, or why there is none.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    adapters::all().map(<[_]>::len)
}

/// Whether some adapter is not a software one.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    adapters::all().is_ok_and(|all| !all.iter().all(adapters::is_software))
}

/// Whether this adapter runs on the CPU, which is known without opening it.
#[doc(hidden)]
pub fn is_software(index: usize) -> bool {
    adapters::all().is_ok_and(|all| all.get(index).is_some_and(adapters::is_software))
}

/// Opens a new instance of a device, with its own queue. Adapters are numbered best first.
#[doc(hidden)]
pub fn open_with(index: usize, overrides: &Overrides) -> Result<Device> {
    let baseline = kernary_core::env::switch("KERNARY_WGPU_BASELINE").then(wgpu::Limits::defaults);
    accelerator::Wgpu::open(index, &runtime::Setup::new(baseline), overrides).map(Device::new)
}

/// The kernels of one of [`TARGETS`], with no adapter present. Compiling one validates its shaders.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    if !TARGETS.contains(&name) {
        return Err(Error::invalid("target", format!("`name` is {name:?}, but must be one of {TARGETS:?}")));
    }
    let capabilities = Capabilities::new(&wgpu::Limits::defaults(), wgpu::Features::empty());
    let builder = Builder::Offline(|dispatch, source, offered| {
        shader::validate(dispatch.name(), source, offered).map(drop)
    });
    let profile = Profile::new(Evidence::StandIn, false);
    Ok(ops::target(name, &Gpu { capabilities, builder }, overrides)?.with_profile(profile))
}
