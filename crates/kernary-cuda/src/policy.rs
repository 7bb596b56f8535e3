//! What a policy sets on CUDA.

use kernary_core::Result;
use kernary_core::backend::PolicyDefaults;
use kernary_core::policy::{Overrides, Policy};

pub(crate) const COMPILER_FLAGS: &str = "compiler_flags";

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
    PolicyDefaults::new("cuda")
        .options(COMPILER_FLAGS, SAFE_FLAGS, reason)
        .usual_collective()
        .resolve(overrides)
}
