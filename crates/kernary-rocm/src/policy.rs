//! What a policy sets on ROCm.

use kernary_core::Result;
use kernary_core::backend::PolicyDefaults;
use kernary_core::policy::{Overrides, Policy};

pub(crate) const COMPILER_FLAGS: &str = "compiler_flags";

/// Clang's options that change only optimization, rounding or debug information. `-ffast-math` is not one: it
/// makes a NaN undefined behaviour, and kernels branch on data that may hold one.
const SAFE_FLAGS: &[&str] = &[
    "-O0",
    "-O1",
    "-O2",
    "-O3",
    "-Os",
    "-g",
    "-gline-tables-only",
    "-funroll-loops",
    "-fno-unroll-loops",
    "-fslp-vectorize",
    "-fno-slp-vectorize",
    "-ffp-contract=off",
    "-ffp-contract=on",
    "-ffp-contract=fast",
    "-fgpu-flush-denormals-to-zero",
    "-fno-hip-fp32-correctly-rounded-divide-sqrt",
];

pub(crate) fn resolve(overrides: &Overrides) -> Result<Policy> {
    let reason = "hipRTC gets only --offload-arch, -O3 and -std=c++17. Blanket fast-math would let it assume \
                  that no value is NaN or infinite, which the optimizers test for.";
    PolicyDefaults::new("rocm")
        .options(COMPILER_FLAGS, SAFE_FLAGS, reason)
        .usual_collective()
        .collective_timeout()
        .first_use_check()
        .resolve(overrides)
}
