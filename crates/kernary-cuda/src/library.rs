//! Finding NVIDIA's libraries.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use kernary_core::backend::{Installations, Library};

/// The CUDA releases whose libraries are used, newest first.
const MAJORS: [i32; 2] = [13, 12];

/// Where toolkits, conda and pip put libraries.
const INSTALLATIONS: Installations = Installations {
    variables: &["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"],
    roots: &["usr/local/cuda*", "opt/cuda", "usr/local"],
    folders: if cfg!(windows) {
        &[
            "bin",
            "bin/x64",
            "Library/bin",
            "Lib/site-packages/nvidia/*/bin",
            "Lib/site-packages/nvidia/*/bin/*",
            "Lib/site-packages/torch/lib",
        ]
    } else {
        &["lib64", "lib", "targets/*/lib", "lib/python3*/*-packages/nvidia/*/lib"]
    },
};

/// One of the toolkit's libraries.
pub(crate) struct Component {
    /// The name in its file name.
    pub stem: &'static str,
    /// What follows the major version in its name on Windows.
    pub windows_suffix: &'static str,
    /// Its name in pip's packages.
    pub package: &'static str,
    /// A pattern for libraries beside it that it needs, which the system's loader would not find there.
    pub companions: Option<&'static str>,
}

impl Component {
    fn file_name(&self, major: i32) -> String {
        let Self { stem, windows_suffix, .. } = self;
        if cfg!(windows) {
            format!("{stem}64_{major}{windows_suffix}.dll")
        } else {
            format!("lib{stem}.so.{major}")
        }
    }

    /// The names that it might have, best first. A release newer than the driver's cannot run on it.
    fn file_names(&self, driver_major: Option<i32>) -> Vec<String> {
        let majors = MAJORS.into_iter().filter(|&major| driver_major.is_none_or(|newest| major <= newest));
        majors.map(|major| self.file_name(major)).collect()
    }

    /// The first candidate that loads and that `accept` takes, or what was wrong and what to install.
    pub fn load<T>(&self, accept: impl Fn(Library) -> Result<T, String>) -> Result<T, String> {
        let driver_major = crate::driver::get().ok().map(|driver| driver.version.0);
        // SAFETY: these are NVIDIA's libraries, whose initializers have no preconditions.
        let loaded = unsafe { INSTALLATIONS.load(&self.file_names(driver_major), self.companions, accept) };
        loaded.map_err(|found| {
            let (major, package) = (driver_major.unwrap_or(MAJORS[0]).min(MAJORS[0]), self.package);
            let pip = if major == 12 { format!("{package}-cu12") } else { format!("'{package}=={major}.*'") };
            format!(
                "{found}. Install the CUDA {major} toolkit, or run `pip install {pip}`; if it is in an unusual \
                 folder, name that in KERNARY_LIBRARY_PATH"
            )
        })
    }
}

/// NCCL, whose file name does not tell which CUDA it was built for, or what was wrong and what to install.
pub(crate) fn nccl(driver_major: i32) -> Result<Library, String> {
    // SAFETY: this is NVIDIA's library, whose initializers have no preconditions.
    unsafe { INSTALLATIONS.load(&["libnccl.so.2"], None, Ok) }.map_err(|found| {
        format!(
            "{found}. Run `pip install nvidia-nccl-cu{}`, which is for Linux; if it is in an unusual folder, name \
             that in KERNARY_LIBRARY_PATH",
            driver_major.min(MAJORS[0])
        )
    })
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const NVRTC: Component =
        Component { stem: "nvrtc", windows_suffix: "0_0", package: "nvrtc", companions: None };

    #[test]
    fn a_release_newer_than_the_driver_is_passed_over() {
        assert_eq!(NVRTC.file_names(Some(13)), ["libnvrtc.so.13", "libnvrtc.so.12"]);
        assert_eq!(NVRTC.file_names(Some(12)), ["libnvrtc.so.12"]);
    }

    #[test]
    fn a_missing_library_says_what_to_install() {
        let absent = Component { stem: "kernary-absent", package: "nvidia-absent", ..NVRTC };
        let message = absent.load(|_| Ok(())).unwrap_err();
        assert!(message.contains("was not found") && message.contains("nvidia-absent"), "{message}");
    }
}
