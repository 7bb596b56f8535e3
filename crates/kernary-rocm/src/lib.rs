//! The ROCm backend of kernary.
//!
//! It builds with no ROCm installed. HIP, hipRTC and rocBLAS are found at run time, and a missing one costs only
//! what needs it. Kernels are compiled on first use from the source that CUDA uses, and cached on disk.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.

mod accelerator;
mod architecture;
mod gemm;
#[cfg(all(test, target_os = "linux"))]
mod headers;
mod hip;
mod hiprtc;
mod library;
mod matrix;
mod policy;
mod rocblas;
mod runtime;
mod toolchain;

use std::sync::Arc;

use architecture::Architecture;
#[doc(hidden)]
pub use architecture::TARGETS;
pub use hiprtc::COMPILE_OPTIONS;
use kernary_core::backend::{KernelDef, compiler_options};
use kernary_core::policy::Overrides;
use kernary_core::{Device, Result, Target};
use kernary_simt::device::Modules;
use kernary_simt::{Driver, Gpu};
use runtime::Context;
use toolchain::RocmToolchain;

/// How many devices HIP offers, which is at least one, or why there is none.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    hip::get()?.device_count()
}

/// Whether the machine seems to have an AMD GPU that is meant to be used, whether or not it can be.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    hip::hardware_present()
}

/// Opens a new instance of a device, with its own queue, under the policy that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn open(index: usize) -> Result<Device> {
    open_with(index, &Overrides::from_env()?)
}

/// As [`open`], with these overrides instead.
#[doc(hidden)]
pub fn open_with(index: usize, overrides: &Overrides) -> Result<Device> {
    accelerator::open(index, overrides).map(Device::new)
}

/// The kernels of an architecture, with no card present. Its answers assume hipRTC and rocBLAS.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    kernels(name, Architecture::named(name)?, None, overrides)
}

/// For tests that read the compiled code: the kernels of [`target`] that have a source, built by `driver`.
#[doc(hidden)]
pub fn target_with_driver(name: &str, driver: Arc<dyn Driver>) -> Result<Target> {
    Ok(Target::new(name, compiled_kernels(Architecture::named(name)?, driver)))
}

/// For tests that read the compiled code: what hipRTC makes of `text` for one of [`TARGETS`].
#[doc(hidden)]
pub fn compile(target: &str, name: &str, text: &str) -> Result<Vec<u8>> {
    hiprtc::get()?.compile(name, text, &Architecture::named(target)?.target_id, &[])
}

/// The release and path of the hipRTC that compiles kernels, or what to install.
#[doc(hidden)]
pub fn compiler() -> Result<String> {
    hiprtc::get().map(ToString::to_string)
}

/// rocBLAS comes first, on the architectures that have kernels for their matrix cores.
fn kernels(
    name: &str,
    architecture: Architecture,
    context: Option<Arc<Context>>,
    overrides: &Overrides,
) -> Result<Target> {
    let (policy, profile) = (policy::resolve(overrides)?, architecture.profile());
    let mut kernels = Vec::from_iter(
        architecture
            .matrix_cores
            .map(|cores| gemm::kernel(&architecture.limits.name, cores, context.clone())),
    );
    let flags = compiler_options(&policy, policy::COMPILER_FLAGS);
    let toolchain = RocmToolchain { target_id: architecture.target_id.clone(), flags };
    kernels.extend(compiled_kernels(architecture, Arc::new(Modules::new(toolchain, context))));
    Ok(Target::with_policy(name, kernels, policy)?.with_profile(profile))
}

/// The kernels for AMD's matrix cores, and then the portable ones.
fn compiled_kernels(architecture: Architecture, driver: Arc<dyn Driver>) -> Vec<KernelDef> {
    let gpu = Gpu { arch: Arc::new(architecture.limits), driver };
    let mut kernels = architecture.matrix_cores.map_or_else(Vec::new, |cores| matrix::kernels(&gpu, cores));
    kernels.extend(kernary_simt::kernels(&gpu));
    kernels
}
