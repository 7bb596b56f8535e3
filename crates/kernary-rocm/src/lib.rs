//! The ROCm backend of kernary.
//!
//! It builds with no ROCm installed. HIP, hipRTC and rocBLAS are found at run time, and a missing one costs only
//! what needs it. Kernels are compiled on first use from the source that CUDA uses, and cached on disk.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.
//!
//! # Differences from CUDA
//!
//! - There are no clusters of blocks. A formula keeps a row in registers only if one block can, which is up to 64 KiB
//!   of inputs. It reads a wider row again for each reduction that waits for another.
//! - Tensors come from `hipMalloc`, since the pool of `hipMallocAsync` can wipe live memory on Radeon cards. A dropped
//!   tensor's memory serves the next of about its size, with no wait. It goes back to HIP at `synchronize`, when memory
//!   runs out, and when such blocks pass an eighth of the card, at which that drop waits for the queue.
//! - A target that the installed compiler does not know is refused before compiling, because hipRTC crashes on one.
//! - `gemm/rocblas` runs with atomics off and its workspace in scratch. Its first build loads all of rocBLAS's kernels,
//!   so that no launch has to. It refuses if rocBLAS has none for the card, since rocBLAS would end the process.
//! - On `gfx950` and RDNA 4, rocBLAS hands products to hipBLASLt, which is not told that atomics are off and loads its
//!   kernels during a launch. That is why `gemm/rocblas` refuses wherever hipBLASLt would be used.
//! - `gemm/rocblas` also refuses `device_alpha`, which rocBLAS would wait for, and f16 on `gfx90a`, where it flushes
//!   subnormal values to zero. kernary's own kernels take both.
//! - `fp6_gemm/rocblas` refuses where `gemm/rocblas` does. rocBLAS adds no bias, so with one it gives f32 sums to a last pass.
//!
//! # What has been checked
//!
//! | Check | Against | Command |
//! | --- | --- | --- |
//! | Every kernel compiles, and its code object keeps to the chip's limits | hipRTC 6.3; upstream clang for `gfx950` | `cargo test -p kernary-rocm --test code_objects -- --ignored`; `KERNARY_TEST_TARGET` and `KERNARY_TEST_FILE` narrow it |
//! | Results, at waves of 64 and 32 | the stand-in | `cargo xtask test-backend rocm --stand-in` |
//! | Two devices, foreign streams, a failure of each call, memory, leaks, old releases | the stand-in | `cargo test -p kernary-rocm --test rocm_device -- --ignored` |
//! | Loading with no card, and refusing an unknown target | HIP 6.3 | `cargo test -p kernary-rocm --test rocm_runtime -- --ignored` |
//! | Signatures, constants and offsets | the headers of HIP 5.2, 6.2 and 7.1, and of hipRTC, comgr and rocBLAS 5.2 and 6 | `KERNARY_TEST_HEADERS=/opt/rocm/include cargo test -p kernary-rocm --lib -- --ignored headers::` |
//! | The hip-rs adapter and its example | HIP 6.2's headers, and the stand-in | `adapters/kernary-hip-rs/check`, whose first lines say what it takes |
//!
//! CI has the headers of HIP and hipRTC 6.2 and of comgr. Those of rocBLAS come only with ROCm, so
//! `cargo xtask report rocm` checks them, from `KERNARY_TEST_HEADERS`.

mod accelerator;
mod architecture;
mod blas;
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
use blas::Blas;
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
    accelerator::open(index, overrides, None).map(Device::new)
}

/// Makes a kernel of another backend's.
type Guest = fn(&Gpu) -> KernelDef;

/// For tests that run another backend's kernel on the stand-in: as [`open`], with that kernel first.
#[doc(hidden)]
pub fn open_with_guest(index: usize, guest: Guest) -> Result<Device> {
    accelerator::open(index, &Overrides::new(), Some(guest)).map(Device::new)
}

/// The kernels of an architecture, with no card present. Its answers assume hipRTC and rocBLAS.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    kernels(name, Architecture::named(name)?, None, overrides, None)
}

/// For tests that read the compiled code: the kernels of [`target`] that have a source, built by `driver`.
#[doc(hidden)]
pub fn target_with_driver(name: &str, driver: Arc<dyn Driver>) -> Result<Target> {
    Ok(Target::new(name, compiled_kernels(Architecture::named(name)?, driver, None)))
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
    guest: Option<Guest>,
) -> Result<Target> {
    let (policy, profile) = (policy::resolve(overrides)?, architecture.profile());
    let blas = context.clone().map(|context| Blas::new(&architecture.limits.name, context));
    let mut kernels =
        Vec::from_iter(architecture.matrix_cores.map(|cores| gemm::kernel(cores, blas.clone())));
    let flags = compiler_options(&policy, policy::COMPILER_FLAGS);
    let toolchain = RocmToolchain { target_id: architecture.target_id.clone(), flags };
    let driver: Arc<dyn Driver> = Arc::new(Modules::new(toolchain, context));
    kernels.extend(
        guest.map(|make| make(&Gpu { arch: Arc::new(architecture.limits.clone()), driver: driver.clone() })),
    );
    kernels.extend(compiled_kernels(architecture, driver, blas));
    Ok(Target::with_policy(name, kernels, policy)?.with_profile(profile))
}

/// The kernels for AMD's matrix cores, and then the portable ones.
fn compiled_kernels(
    architecture: Architecture,
    driver: Arc<dyn Driver>,
    blas: Option<Arc<Blas>>,
) -> Vec<KernelDef> {
    let gpu = Gpu { arch: Arc::new(architecture.limits), driver };
    let mut kernels =
        architecture.matrix_cores.map_or_else(Vec::new, |cores| matrix::kernels(&gpu, cores, blas));
    kernels.extend(kernary_simt::kernels(&gpu));
    kernels
}
