//! Finding and loading NVIDIA's libraries.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use std::env;
use std::path::{Path, PathBuf};

pub(crate) use libloading::Library;

/// The CUDA releases whose libraries are used, newest first.
const MAJORS: [i32; 2] = [13, 12];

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

    /// Where the library might be, best first. A release newer than the driver's cannot run on it.
    fn candidates(
        &self,
        preferred: &[PathBuf],
        others: &[PathBuf],
        driver_major: Option<i32>,
    ) -> Vec<PathBuf> {
        let majors = MAJORS.into_iter().filter(|&major| driver_major.is_none_or(|newest| major <= newest));
        let names: Vec<_> = majors.map(|major| self.file_name(major)).collect();
        let inside = |folders: &[PathBuf]| -> Vec<PathBuf> {
            let paths = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
            paths.filter(|path| path.is_file()).collect()
        };
        // A bare name is left to the system's loader, which also knows what the process has loaded already.
        [inside(preferred), names.iter().map(PathBuf::from).collect(), inside(others)].concat()
    }

    /// The first candidate that loads and that `accept` takes, or what was wrong and what to install.
    pub fn load<T>(
        &self,
        accept: impl Fn(&'static Library, &Path) -> Result<T, String>,
    ) -> Result<T, String> {
        let driver_major = crate::driver::get().ok().map(|driver| driver.version.0);
        let mut problems = Vec::new();
        for path in self.candidates(&preferred_folders(), &installed_folders(), driver_major) {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            for companion in
                folder.zip(self.companions).into_iter().flat_map(|(at, pattern)| matches(at, pattern))
            {
                open(&companion).inspect_err(|problem| log::debug!("{problem}")).ok();
            }
            match open(&path) {
                Err(_) if folder.is_none() => {}
                Err(problem) => problems.push(problem),
                Ok(library) => match accept(library, &path) {
                    Ok(accepted) => return Ok(accepted),
                    Err(problem) => problems.push(format!("{} {problem}", path.display())),
                },
            }
        }
        let major = driver_major.unwrap_or(MAJORS[0]).min(MAJORS[0]);
        let (name, package) = (self.file_name(major), self.package);
        let found = if problems.is_empty() { format!("{name} was not found") } else { problems.join("; ") };
        let pip = if major == 12 { format!("{package}-cu12") } else { format!("'{package}=={major}.*'") };
        Err(format!(
            "{found}. Install the CUDA {major} toolkit, or run `pip install {pip}`; if it is in an unusual \
             folder, name that in KERNARY_LIBRARY_PATH"
        ))
    }
}

/// Loads a library for the life of the process, since its code may be running until the end.
pub(crate) fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: these are NVIDIA's libraries, whose initializers have no preconditions.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => {
            let cause =
                std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            Err(format!("{} does not load: {cause}", path.display()))
        }
    }
}

/// Declares a table of C functions that is filled from a library, or names the one that is missing.
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn load(library: &'static $crate::library::Library) -> std::result::Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the signature is that of NVIDIA's header, and the library is never unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("lacks ", stringify!($name)))?,
                )*})
            }
        }
    };
}
pub(crate) use functions;

/// The user's own choices: `KERNARY_LIBRARY_PATH`, then the executable's folder.
pub(crate) fn preferred_folders() -> Vec<PathBuf> {
    let beside_executable = env::current_exe().ok().and_then(|path| path.parent().map(Path::to_owned));
    kernary_core::env::library_path().into_iter().chain(beside_executable).collect()
}

/// Where toolkits, conda and pip put libraries, active environments first.
fn installed_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX", "VIRTUAL_ENV"].map(env::var_os);
    let mut prefixes: Vec<PathBuf> = named.into_iter().flatten().map(PathBuf::from).collect();
    // A program on PATH gives away its environment: nvcc its toolkit, python its packages.
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        prefixes.extend(folder.parent().map(Path::to_owned));
        prefixes.push(folder);
    }
    if let Some(home) = env::home_dir() {
        prefixes.push(home.join(".local"));
        prefixes.extend(matches(&home, ".pyenv/versions/*"));
    }
    if cfg!(unix) {
        prefixes.extend(
            ["usr/local/cuda*", "opt/cuda", "usr/local"].iter().flat_map(|p| matches(Path::new("/"), p)),
        );
    }
    folders_under(&prefixes)
}

fn folders_under(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    let patterns: &[&str] = if cfg!(windows) {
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
    };
    // A relative prefix would make the working folder a place to load code from.
    let absolute = prefixes.iter().filter(|prefix| prefix.is_absolute());
    absolute.flat_map(|prefix| patterns.iter().flat_map(move |pattern| matches(prefix, pattern))).collect()
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const NVRTC: Component =
        Component { stem: "nvrtc", windows_suffix: "0_0", package: "nvrtc", companions: None };

    #[test]
    fn versioned_names_are_found_in_toolkit_conda_and_pip_layouts() {
        let root = tempfile::Builder::new().prefix("odd [name]").tempdir().unwrap();
        let files = [
            "lib64/libnvrtc.so.13",
            "lib/libnvrtc.so.12",
            "targets/x86_64-linux/lib/libnvrtc.so.12",
            "lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ]
        .map(|file| root.path().join(file));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let folders = folders_under(&[root.path().into()]);
        assert_eq!(NVRTC.candidates(&folders, &[], Some(13))[..5], files);
        let for_an_older_driver = NVRTC.candidates(&[], &folders, Some(12));
        assert_eq!(
            for_an_older_driver,
            ["libnvrtc.so.12".into(), files[1].clone(), files[2].clone(), files[4].clone()]
        );
    }

    #[test]
    fn a_missing_library_says_what_to_install() {
        let absent = Component { stem: "kernary-absent", package: "nvidia-absent", ..NVRTC };
        let message = absent.load(|_, _| Ok(())).unwrap_err();
        assert!(message.contains("was not found") && message.contains("nvidia-absent"), "{message}");
    }
}
