//! The stand-in's library, under the vendor's file names.

use std::collections::BTreeMap;
use std::env::consts::DLL_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn lay_out(package: &'static str, file_names: &[&str]) -> Result<PathBuf> {
    let library = build_once(package)?;
    let folder = library.with_file_name("stand-ins").join(file_names.join("+"));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let relative = Path::new("../..").join(library.file_name().context("the library has no name")?);
    for name in file_names {
        match link(&relative, folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked.with_context(|| format!("cannot link {name} in {}", folder.display()))?,
        }
    }
    Ok(folder)
}

#[cfg(unix)]
use std::os::unix::fs::symlink as link;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as link;

fn build_once(package: &'static str) -> Result<PathBuf> {
    static BUILT: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains_key(package) {
        built.insert(package, build(package)?);
    }
    Ok(built[package].clone())
}

fn build(package: &str) -> Result<PathBuf> {
    // Cargo's value at run time wins, since a checkout can move without the caller being rebuilt.
    let member = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["build", "--quiet", "--message-format=json-render-diagnostics", "--package", package])
        .current_dir(member)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start cargo")?;
    ensure!(output.status.success(), "building {package} ended with {}", output.status);
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == package.replace('-', "_"))
        .filter_map(|message| message["filenames"].as_array().cloned())
        .flatten()
        .find_map(|file| file.as_str().filter(|file| file.ends_with(DLL_SUFFIX)).map(PathBuf::from))
        .with_context(|| format!("{package} built no shared library"))
}
