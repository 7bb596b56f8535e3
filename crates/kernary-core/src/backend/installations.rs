//! Finding a vendor's library where its installers put it.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use std::env;
use std::path::{Path, PathBuf};

use super::Library;

/// Where a vendor's installers put libraries.
///
/// Installations are looked for under the `variables`, the active conda and Python environments, each entry of
/// `PATH`, `~/.local`, pyenv and the `roots`, in that order.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Installations {
    /// Environment variables that name an installation.
    pub variables: &'static [&'static str],
    /// Patterns, relative to `/`, for the usual installations on Unix.
    pub roots: &'static [&'static str],
    /// Patterns for the folders of an installation that hold libraries.
    pub folders: &'static [&'static str],
}

impl Installations {
    /// The first library with one of the file `names` that loads and that `accept` takes, or what was wrong.
    ///
    /// The order is [`Library::preferred_folders`], the system's loader, and then the installations.
    /// `companions` is a pattern for libraries beside it that it needs, which the system's loader would not find
    /// there. A reason from `accept` reads on from the library's path.
    ///
    /// # Safety
    /// As for [`Library::open`], of any library with these names.
    pub unsafe fn load<T>(
        &self,
        names: &[impl AsRef<str>],
        companions: Option<&str>,
        accept: impl Fn(Library) -> Result<T, String>,
    ) -> Result<T, String> {
        // SAFETY: the caller vouches for the libraries.
        let open = |path: &Path| unsafe { Library::open(path) };
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        let mut problems = Vec::new();
        for path in candidates(&names, &Library::preferred_folders(), &self.folders_under(&self.prefixes())) {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            for companion in folder.zip(companions).into_iter().flat_map(|(at, pattern)| matches(at, pattern))
            {
                open(&companion).inspect_err(|problem| log::debug!("{problem}")).ok();
            }
            match open(&path) {
                Err(_) if folder.is_none() => {}
                Err(problem) => problems.push(problem),
                Ok(library) => match accept(library) {
                    Ok(accepted) => return Ok(accepted),
                    Err(problem) => problems.push(format!("{} {problem}", path.display())),
                },
            }
        }
        if problems.is_empty() {
            return Err(format!("{} was not found", names.first().unwrap_or(&"the library")));
        }
        Err(problems.join("; "))
    }

    fn prefixes(&self) -> Vec<PathBuf> {
        let variables = self.variables.iter().chain(&["CONDA_PREFIX", "VIRTUAL_ENV"]);
        let mut prefixes: Vec<PathBuf> = variables.filter_map(env::var_os).map(PathBuf::from).collect();
        // A program on PATH gives away its environment: a compiler its toolkit, python its packages.
        for folder in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
            prefixes.extend(folder.parent().map(Path::to_owned));
            prefixes.push(folder);
        }
        if let Some(home) = env::home_dir() {
            prefixes.push(home.join(".local"));
            prefixes.extend(matches(&home, ".pyenv/versions/*"));
        }
        if cfg!(unix) {
            prefixes.extend(self.roots.iter().flat_map(|pattern| matches(Path::new("/"), pattern)));
        }
        prefixes
    }

    fn folders_under(&self, prefixes: &[PathBuf]) -> Vec<PathBuf> {
        // A relative prefix would make the working folder a place to load code from.
        let absolute = prefixes.iter().filter(|prefix| prefix.is_absolute());
        absolute
            .flat_map(|prefix| self.folders.iter().flat_map(move |folder| matches(prefix, folder)))
            .collect()
    }
}

/// Where a library might be, best first.
fn candidates(names: &[&str], preferred: &[PathBuf], others: &[PathBuf]) -> Vec<PathBuf> {
    let inside = |folders: &[PathBuf]| -> Vec<PathBuf> {
        let paths = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        paths.filter(|path| path.is_file()).collect()
    };
    // A bare name is left to the system's loader, which also knows what the process has loaded already.
    [inside(preferred), names.iter().map(PathBuf::from).collect(), inside(others)].concat()
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const INSTALLATIONS: Installations = Installations {
        variables: &[],
        roots: &[],
        folders: &["lib64", "lib", "lib/python3*/*-packages/vendor/*/lib"],
    };

    #[test]
    fn chosen_folders_come_before_the_loader_and_installations_after_it() {
        let root = tempfile::Builder::new().prefix("odd [name]").tempdir().unwrap();
        let files =
            ["lib64/libx.so.2", "lib/libx.so.1", "lib/python3.12/site-packages/vendor/x/lib/libx.so.2"]
                .map(|file| root.path().join(file));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let folders = INSTALLATIONS.folders_under(&[root.path().into()]);
        assert_eq!(candidates(&["libx.so.2", "libx.so.1"], &folders, &[])[..3], files);
        assert_eq!(candidates(&["libx.so.1"], &[], &folders), ["libx.so.1".into(), files[1].clone()]);
    }

    #[test]
    fn the_working_folder_is_not_searched() {
        let sources = Installations { folders: &["src"], ..INSTALLATIONS };
        assert_eq!(sources.folders_under(&[env::current_dir().unwrap(), ".".into()]).len(), 1);
    }

    #[test]
    fn a_missing_library_is_named() {
        // SAFETY: there is no such library.
        let outcome = unsafe { INSTALLATIONS.load(&["libkernary-absent.so.1"], None, |_| Ok(())) };
        assert_eq!(outcome.unwrap_err(), "libkernary-absent.so.1 was not found");
    }
}
