//! Builds of the library in the settings that users bring.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::checklist::Checklist;
use crate::mpi;
use crate::process::{Run, cargo, command};

#[derive(Deserialize)]
pub struct Workspace {
    packages: Vec<Package>,
    pub target_directory: PathBuf,
}

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// `None` unless the manifest restricts publishing.
    publish: Option<Vec<String>>,
    pub features: BTreeMap<String, Vec<String>>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

impl Package {
    /// The name of its library, as Rust code spells it.
    pub fn library(&self) -> Option<&str> {
        self.targets.iter().find(|target| target.kind == ["lib"]).map(|target| &*target.name)
    }
}

impl Workspace {
    pub fn read() -> Result<Self> {
        cargo("metadata --no-deps --format-version 1").read_json()
    }

    pub fn published(&self) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(|package| package.publish.is_none())
    }

    pub fn library(&self) -> Result<&Package> {
        self.packages.iter().find(|package| package.name == "kernary").context("no package is called kernary")
    }

    /// One target folder for all these builds, so that dependencies are compiled once.
    pub fn side_target(&self) -> PathBuf {
        self.target_directory.join("xtask")
    }

    /// Cargo in the side folder, unoptimized as in a user's debug build.
    pub fn side_cargo(&self, args: &str) -> Command {
        let mut cargo = cargo(args);
        cargo.env("CARGO_TARGET_DIR", self.side_target());
        cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo
    }
}

pub fn check(list: &mut Checklist) {
    list.check("the library builds with each feature alone", each_feature);
    list.check("the library builds with an unknown nvcc on PATH", unknown_nvcc);
}

fn each_feature() -> Result<()> {
    let workspace = Workspace::read()?;
    let features = workspace.library()?.features.keys().filter(|feature| *feature != "default");
    for feature in [""].into_iter().chain(features.map(String::as_str)) {
        if feature == "mpi" && mpi::find_tools().is_err() {
            println!("skipped the feature mpi: Open MPI is missing");
            continue;
        }
        println!("features: [{feature}]");
        let mut build = workspace.side_cargo("build --package kernary --no-default-features --features");
        // Without `pin-cudarc`, the user must pick cudarc's CUDA version.
        build.arg(feature).env("CUDARC_CUDA_VERSION", "13000").run()?;
    }
    Ok(())
}

/// cudarc's build script panics on an nvcc that it does not list, if it is allowed to ask.
fn unknown_nvcc() -> Result<()> {
    let (workspace, folder) = (Workspace::read()?, tempfile::tempdir()?);
    let source = folder.path().join("nvcc.rs");
    let banner = r"nvcc: NVIDIA (R) Cuda compiler driver\n\n\nCuda compilation tools, release 99.9, V99.9.0";
    fs::write(&source, format!(r#"fn main() {{ println!("{banner}"); }}"#))?;
    command("rustc", "--out-dir").arg(folder.path()).arg(source).run()?;

    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([folder.path().into()].into_iter().chain(env::split_paths(&inherited)))?;
    // Cargo does not run a build script again just because PATH changed.
    workspace.side_cargo("clean --package cudarc").run()?;
    workspace.side_cargo("build --package kernary").env("PATH", path).env_remove("CUDARC_CUDA_VERSION").run()
}
