//! What a policy sets on CUDA.

use kernary_core::Result;
use kernary_core::backend::PolicyDefaults;
use kernary_core::policy::{Overrides, Policy};

use crate::architecture::MOST_CLUSTER_BLOCKS;

pub(crate) const COMPILER_FLAGS: &str = "compiler_flags";
pub(crate) const CLUSTER_BLOCKS: &str = "cluster_blocks";

/// NVRTC's options that change only optimization, rounding or debug information.
const SAFE_FLAGS: &[&str] = &[
    "--device-debug",
    "-G",
    "--dopt=on",
    "--generate-line-info",
    "-lineinfo",
    "--extra-device-vectorization",
    "--ptxas-options=-O#",
    "--Ofast-compile=min",
    "--Ofast-compile=mid",
    "--Ofast-compile=max",
    "--fmad=true",
    "--fmad=false",
    "--ftz=true",
    "--ftz=false",
    "--prec-div=true",
    "--prec-div=false",
    "--prec-sqrt=true",
    "--prec-sqrt=false",
    "--use_fast_math",
];

pub(crate) fn resolve(overrides: &Overrides) -> Result<Policy> {
    let reason = "NVRTC gets only -arch, -std=c++17 and -default-device. It optimizes fully by default, and \
                  blanket fast-math would flush subnormals and loosen every division.";
    let why_eight = "Smaller clusters are used where the device has no room for these, as under MIG or MPS.";
    PolicyDefaults::new("cuda")
        .options(COMPILER_FLAGS, SAFE_FLAGS, reason)
        .count(CLUSTER_BLOCKS, MOST_CLUSTER_BLOCKS, 1..=MOST_CLUSTER_BLOCKS, why_eight)
        .usual_collective()
        .collective_timeout()
        .first_use_check()
        .resolve(overrides)
}

/// The largest cluster that the policy allows. Kernels are written for limits that are powers of two.
pub(crate) fn cluster_blocks(policy: &Policy) -> usize {
    let most = policy.get(CLUSTER_BLOCKS).and_then(|setting| setting.value().as_count());
    1 << most.unwrap_or(MOST_CLUSTER_BLOCKS).ilog2()
}
