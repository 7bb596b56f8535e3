//! The CPU backend of kernary.
//!
//! Kernels use AVX-512 or AVX2 where the processor has it, and otherwise the target's baseline, which is SSE2
//! or NEON. Unless the policy sets `threads`, large problems run on the current rayon pool, so
//! `RAYON_NUM_THREADS` or `ThreadPool::install` sets their number; small ones stay on the calling
//! thread. Results are bit-identical for any number of threads.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.

mod blocks;
mod column_sums;
mod device;
mod float;
mod formula;
mod kernels;
mod memory;
mod operands;
mod panels;
mod parallel;
mod policy;
mod prefetch;
mod simd;
mod streaming;
mod threads;

use kernary_core::backend::Profile;
use kernary_core::policy::Overrides;
use kernary_core::{Device, Evidence, Result, Target};

use crate::device::Cpu;
use crate::simd::Isa;
use crate::threads::Threads;

const NAME: &str = "cpu";

/// Opens the CPU as a device named `cpu`, under the policy that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn open() -> Result<Device> {
    open_with(&Overrides::from_env()?)
}

/// As [`open`], with these overrides instead.
#[doc(hidden)]
pub fn open_with(overrides: &Overrides) -> Result<Device> {
    Cpu::new(policy::resolve(overrides)?).map(Device::new)
}

/// The CPU's kernels under the default policy. They accept the same calls on every processor.
#[doc(hidden)]
pub fn target() -> Target {
    target_with(&Overrides::new()).expect("the defaults are valid")
}

/// As [`target`], with overrides of its default policy. They need not suit this processor.
#[doc(hidden)]
pub fn target_with(overrides: &Overrides) -> Result<Target> {
    let kernels = device::kernels(Isa::Portable, Threads::Callers, &Default::default());
    Ok(Target::with_policy(NAME, kernels, policy::resolve(overrides)?)?.with_profile(profile()))
}

fn profile() -> Profile {
    let has_run = cfg!(target_arch = "x86_64");
    Profile::new(if has_run { Evidence::Hardware } else { Evidence::Compiled }, has_run)
}
