//! Finding AMD's libraries, and declaring what is used of them.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use std::fs;
use std::path::{Path, PathBuf};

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

/// `lib{stem}.so` with each of `versions`, and then with none, as in PyTorch's wheels.
fn file_names(stem: &str, versions: &[i32]) -> Vec<String> {
    let versioned = versions.iter().map(|version| format!("lib{stem}.so.{version}"));
    versioned.chain([format!("lib{stem}.so")]).collect()
}

/// The file of `lib{stem}`, if the process has loaded it.
pub(crate) fn mapped(stem: &str) -> Option<PathBuf> {
    let (maps, name) = (fs::read_to_string("/proc/self/maps").ok()?, format!("/lib{stem}.so"));
    let mut paths = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    paths.find(|path| path.contains(&name)).map(PathBuf::from)
}

/// The runtime. One that the process has already is the only choice: streams and memory belong to their runtime.
pub(crate) fn load_runtime<T>(
    versions: &[i32],
    accept: impl Fn(Library) -> Result<T, String>,
) -> Result<T, String> {
    match mapped("amdhip64") {
        Some(path) => open(&path, accept),
        None => search(&file_names("amdhip64", versions), accept),
    }
}

/// A library that works with `runtime`, from the same folder if it is there. A stand-in and the real thing never mix.
pub(crate) fn load_beside<T>(
    runtime: &Library,
    stem: &str,
    versions: &[i32],
    accept: impl Fn(Library) -> Result<T, String>,
) -> Result<T, String> {
    let names = file_names(stem, versions);
    let accept = |library: Library| {
        if library.is_stand_in() != runtime.is_stand_in() {
            return Err(format!("does not go with {}: one is a stand-in", runtime.path().display()));
        }
        accept(library)
    };
    let mut beside = names.iter().map(|name| runtime.path().with_file_name(name));
    match beside.find(|path| path.is_absolute() && path.is_file()) {
        Some(path) => open(&path, accept),
        None => search(&names, accept),
    }
}

fn open<T>(path: &Path, accept: impl Fn(Library) -> Result<T, String>) -> Result<T, String> {
    // SAFETY: these are AMD's libraries, whose initializers have no preconditions.
    accept(unsafe { Library::open(path) }?).map_err(|problem| format!("{} {problem}", path.display()))
}

fn search<T>(names: &[String], accept: impl Fn(Library) -> Result<T, String>) -> Result<T, String> {
    // SAFETY: as in `open`.
    unsafe { INSTALLATIONS.load(names, None, accept) }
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
