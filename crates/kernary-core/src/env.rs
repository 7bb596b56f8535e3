//! Every environment variable of kernary's own is read here. An empty one counts as unset.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn paths(name: &str) -> Vec<PathBuf> {
    variable(name).map_or_else(Vec::new, |paths| std::env::split_paths(&paths).collect())
}

/// A backend's own switch, which is on unless it is unset or `0`.
pub fn switch(name: &str) -> bool {
    variable(name).is_some_and(|value| value != "0")
}

/// `KERNARY_DEVICE`: the device that `best` opens instead of choosing.
pub fn device() -> Option<String> {
    variable("KERNARY_DEVICE").map(|name| name.to_string_lossy().into_owned())
}

/// `KERNARY_CACHE_DIR`, else `kernary` in the user's cache folder: where compiled kernels are kept.
pub fn cache_dir() -> Option<PathBuf> {
    variable("KERNARY_CACHE_DIR").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("kernary")))
}

/// `KERNARY_LIBRARY_PATH`: folders searched for vendor libraries before any other, separated as in `PATH`.
pub fn library_path() -> Vec<PathBuf> {
    paths("KERNARY_LIBRARY_PATH")
}

/// `KERNARY_POLICY`: the file of [`Overrides`](crate::policy::Overrides).
pub(crate) fn policy() -> Option<PathBuf> {
    variable("KERNARY_POLICY").map(PathBuf::from)
}

/// `KERNARY_BUNDLE`: files of compiled kernels, separated as in `PATH`.
pub fn bundles() -> Vec<PathBuf> {
    paths("KERNARY_BUNDLE")
}

/// `KERNARY_RECORD`: the file to which each distinct call is added.
pub fn record() -> Option<PathBuf> {
    variable("KERNARY_RECORD").map(PathBuf::from)
}

/// Logs a warning that must be seen, so with no logger it goes to stderr.
pub fn warn(message: &str) {
    if log::log_enabled!(log::Level::Warn) {
        log::warn!("{message}");
    } else {
        // Not `eprintln!`, which panics if stderr is closed.
        writeln!(std::io::stderr(), "warning: {message}").ok();
    }
}
