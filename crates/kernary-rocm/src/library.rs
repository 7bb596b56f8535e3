//! Finding AMD's libraries, and declaring what is used of them.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use kernary_core::backend::{Installations, Library};

/// Where ROCm's installers, distributions, conda and pip put libraries.
const INSTALLATIONS: Installations = Installations {
    variables: &["ROCM_PATH", "ROCM_HOME", "HIP_PATH"],
    roots: &["opt/rocm", "opt/rocm-*", "usr/local"],
    folders: &[
        "lib",
        "lib64",
        "lib/python3*/*-packages/_rocm_sdk_*/lib",
        "lib/python3*/*-packages/torch/lib",
    ],
};

/// The first `lib{stem}.so` with one of `versions`, or with none, that `accept` takes.
pub(crate) fn load<T>(
    stem: &str,
    versions: &[i32],
    accept: impl Fn(Library) -> Result<T, String>,
) -> Result<T, String> {
    let versioned = versions.iter().map(|version| format!("lib{stem}.so.{version}"));
    // PyTorch's wheels have only the name without a version.
    let names: Vec<_> = versioned.chain([format!("lib{stem}.so")]).collect();
    // SAFETY: these are AMD's libraries, whose initializers have no preconditions.
    unsafe { INSTALLATIONS.load(&names, None, accept) }
}

/// Declares integers under their names in AMD's headers, and lists them for the test that reads those.
macro_rules! c_constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(#[allow(non_upper_case_globals)] pub(crate) const $name: $type = $value;)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}
pub(crate) use c_constants;
