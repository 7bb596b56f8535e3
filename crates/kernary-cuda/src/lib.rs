//! The CUDA backend of kernary.
//!
//! It builds with no toolkit. The driver, NVRTC and cuBLASLt are found at run time, and a missing one costs
//! only what needs it. Kernels are compiled on first use, each variant on its own, and cached on disk.
//!
//! From sm_90 on, a kernel may start while the one before it drains, so each calls `await_earlier_kernels()` before it
//! touches global memory. Only `lamb/on_chip` has blocks that wait for each other across the grid. Its launch is
//! cooperative, with only as many blocks as its stream's context runs at once, in a green context too.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.

mod accelerator;
mod architecture;
mod attention;
mod batched_gemm;
#[cfg(test)]
mod card;
mod cublaslt;
mod driver;
mod fp6_gemm;
mod fp6_grouped;
mod gemm;
mod green;
mod grouped;
mod launch;
mod library;
mod linear;
mod nvrtc;
mod occupancy;
mod padded_gemm;
mod policy;
#[cfg(test)]
mod reach;
mod runtime;
mod slices;
mod tensor_core;
mod toolchain;

use std::sync::Arc;

use architecture::Architecture;
#[doc(hidden)]
pub use architecture::TARGETS;
pub use cudarc;
/// For the test that runs it under emulation.
#[doc(hidden)]
pub use fp6_gemm::scaled::kernel as scaled_mma;
use kernary_core::backend::{KernelDef, compiler_options};
use kernary_core::policy::Overrides;
use kernary_core::{Device, Result, Target};
use kernary_simt::Gpu;
use kernary_simt::device::Modules;
use runtime::Context;
pub use slices::{Lender, with_slices};
use toolchain::CudaToolchain;

/// How many devices the driver offers, which is at least one, or why there is none.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    driver::get().map(|driver| driver.device_count)
}

/// Whether the machine seems to have an NVIDIA GPU that is meant to be used, whether or not it can be.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    driver::hardware_present()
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

/// The kernels of an architecture, with no card present. Its answers assume NVRTC and cuBLASLt.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    let architecture = Architecture::named(name)?;
    kernels(&architecture.limits.name.clone(), architecture, None, overrides)
}

/// The version and path of the NVRTC that compiles kernels, or what to install.
#[doc(hidden)]
pub fn compiler() -> Result<String> {
    nvrtc::get().map(ToString::to_string)
}

fn kernels(
    name: &str,
    mut architecture: Architecture,
    context: Option<Arc<Context>>,
    overrides: &Overrides,
) -> Result<Target> {
    let (capability, profile, policy) =
        (architecture.capability, architecture.profile(), policy::resolve(overrides)?);
    architecture.limits.cluster_blocks =
        architecture.limits.cluster_blocks.min(policy::cluster_blocks(&policy));
    let toolchain = CudaToolchain { capability, flags: compiler_options(&policy, policy::COMPILER_FLAGS) };
    let gpu = Gpu {
        arch: Arc::new(architecture.limits),
        driver: Arc::new(Modules::new(toolchain, context.clone())),
    };
    Ok(Target::with_policy(name, kernel_list(&gpu, capability, context), policy)?.with_profile(profile))
}

/// NVIDIA's own kernels, and then the portable ones.
fn kernel_list(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> Vec<KernelDef> {
    let blas = context.clone().map(gemm::Blas::new);
    let mut kernels = fp6_gemm::kernels(gpu, capability, blas.clone());
    kernels.extend(attention::kernels(gpu, capability, context.clone()));
    kernels.push(batched_gemm::kernel(capability, blas.clone()));
    kernels.extend(grouped::kernels(gpu, capability, context));
    kernels.push(fp6_grouped::kernel(gpu, capability));
    kernels.push(padded_gemm::kernel(gpu, capability, blas.clone()));
    kernels.extend([gemm::kernel(capability, blas.clone()), linear::kernel(capability, blas)]);
    kernels.extend((capability == architecture::HOPPER).then(|| kernary_simt::lamb_on_chip(gpu)));
    kernels.extend(kernary_simt::kernels(gpu));
    kernels
}
