//! Builds of the library in the settings that users bring.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use crate::checklist::Checklist;
use crate::mpi;
use crate::process::{Run, cargo, command, say};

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
    /// The name of its library or its macros, as Rust code spells it.
    pub fn library(&self) -> Option<&str> {
        let is_library = |target: &&Target| target.kind == ["lib"] || target.kind == ["proc-macro"];
        self.targets.iter().find(is_library).map(|target| &*target.name)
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

/// Targets that kernary has not run on, but must pass `cargo check` for.
const OTHER_TARGETS: [&str; 3] =
    ["aarch64-unknown-linux-gnu", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// What every run of the tests checks.
pub fn check_portability(list: &mut Checklist, is_full: bool) {
    list.check("candle's CUDA picks cudarc's version and its linking", beside_candle);
    let rustc = env::var_os("KERNARY_TEST_RUSTC").unwrap_or("rustc".into());
    // Without `pin-cudarc` and nvcc, cudarc declares its newest CUDA. The other builds have its oldest.
    let library = "--package kernary --no-default-features --features cpu,cuda,hpu,rocm";
    let whole = is_full.then_some(("the workspace", "--workspace --exclude *-stand-in"));
    for (what, selection) in [("the library with no wgpu and no SDK", library)].into_iter().chain(whole) {
        for target in OTHER_TARGETS {
            let folder = command(&rustc, "--print target-libdir --target").arg(target).read();
            let has_std = folder.is_ok_and(|folder| Path::new(folder.trim()).is_dir());
            let advice =
                format!("run `rustup target add {target}`, or name a rustc with it in KERNARY_TEST_RUSTC");
            let (name, rustc) = (format!("{what} passes `cargo check` for {target}"), rustc.clone());
            list.optional(&name, has_std.then_some(()).ok_or(&advice), move || {
                let workspace = Workspace::read()?;
                let mut check =
                    workspace.side_cargo(&format!("check --locked --target {target} {selection}"));
                // Another compiler would rebuild the side folder's macros and build scripts.
                check.env("RUSTC", rustc).env("CARGO_TARGET_DIR", workspace.side_target().join("cross"));
                Nvcc::absent()?.run(check)
            });
        }
    }
}

/// These clean and rebuild in the side folder, so they must not overlap with its other users.
pub fn check(list: &mut Checklist) {
    list.check("the library builds with each feature alone, and with no SDK", each_feature);
    list.check("the library builds with an unknown nvcc on PATH", unknown_nvcc);
}

fn each_feature() -> Result<()> {
    let (workspace, nvcc) = (Workspace::read()?, Nvcc::absent()?);
    let features = workspace.library()?.features.keys().filter(|feature| *feature != "default");
    for feature in [""].into_iter().chain(features.map(String::as_str)) {
        if feature == "mpi" && mpi::find_tools().is_err() {
            say("skipped the feature mpi: Open MPI is missing");
            continue;
        }
        say(format_args!("features: [{feature}]"));
        let mut build = workspace.side_cargo("build --package kernary --no-default-features --features");
        build.arg(feature);
        nvcc.run(build)?;
    }
    // No feature changes another's code, so each alone and all together stand for every combination.
    nvcc.run(
        workspace
            .side_cargo("build --package kernary --no-default-features --features cpu,cuda,hpu,rocm,wgpu"),
    )
}

/// candle's own build needs nvcc, so this reads the features that cudarc would get.
fn beside_candle() -> Result<()> {
    let mut tree =
        cargo("tree --package kernary-candle --features cuda --edges normal --invert cudarc --depth 0");
    let line = tree.args(["--format", "{f}"]).read()?;
    let features = Vec::from_iter(line.trim().split(','));
    ensure!(features.contains(&"dynamic-linking"), "candle no longer links CUDA: {line}");
    let overrides = |feature: &&str| feature.starts_with("cuda-1") || *feature == "dynamic-loading";
    ensure!(!features.iter().any(overrides), "kernary overrides candle's choice: {line}");
    Ok(())
}

/// cudarc's build script panics on an nvcc that it does not list, if it is allowed to ask.
fn unknown_nvcc() -> Result<()> {
    let workspace = Workspace::read()?;
    let banner = r"nvcc: NVIDIA (R) Cuda compiler driver\n\n\nCuda compilation tools, release 99.9, V99.9.0";
    // Cargo does not run a build script again just because PATH changed.
    workspace.side_cargo("clean --package cudarc").run()?;
    Nvcc::new(&format!(r#"println!("{banner}")"#))?.run(workspace.side_cargo("build --package kernary"))
}

/// A program that hides the machine's own nvcc.
struct Nvcc(TempDir);

impl Nvcc {
    fn new(main: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let source = folder.path().join("nvcc.rs");
        fs::write(&source, format!("fn main() {{ {main} }}"))?;
        command("rustc", "--out-dir").arg(folder.path()).arg(source).run()?;
        Ok(Self(folder))
    }

    /// cudarc takes one that fails for none.
    fn absent() -> Result<Self> {
        Self::new("std::process::exit(1)")
    }

    fn run(&self, mut cargo: Command) -> Result<()> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths([self.0.path().into()].into_iter().chain(env::split_paths(&inherited)))?;
        cargo.env("PATH", path).env_remove("CUDARC_CUDA_VERSION").run()
    }
}
