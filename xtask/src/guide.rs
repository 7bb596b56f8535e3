//! The backend of docs/backends.md, which is built outside the workspace.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::builds::Workspace;
use crate::process::{Artifacts, Run, command, root};

pub const CRATE: &str = "examples/thread-backend";

pub fn check(artifacts: &Artifacts) -> Result<()> {
    let (folder, guide) = (root().join(CRATE), fs::read_to_string(root().join("docs/backends.md"))?);
    let shows = |text: &str| guide.replace('\r', "").contains(&format!("\n{}```\n", text.replace('\r', "")));
    let mut files = vec![folder.join("Cargo.toml")];
    for subfolder in ["src", "tests", "examples"] {
        for entry in fs::read_dir(folder.join(subfolder))? {
            files.push(entry?.path());
        }
    }
    for file in files {
        ensure!(shows(&fs::read_to_string(&file)?), "no block of the guide equals {}", file.display());
    }
    let printed = run(artifacts, &folder)?;
    ensure!(shows(&printed), "no block of the guide equals what the example prints:\n{printed}");
    Ok(())
}

/// Runs the tests of the backend in `folder` on the workspace's build of kernary. Returns what its example prints.
pub fn run(artifacts: &Artifacts, folder: &Path) -> Result<String> {
    let built = tempfile::tempdir()?;
    let library = built.path().join("libthread_backend.rlib");
    let mut rustc = artifacts.compiler("rustc", &["kernary_core"])?;
    rustc.arg("--crate-type=lib").arg("--crate-name=thread_backend").arg(folder.join("src/lib.rs"));
    rustc.arg("-o").arg(&library).run()?;
    let program = |source: &str, options: &[&str]| -> Result<_> {
        let mut rustc = artifacts.compiler("rustc", &["kernary_core", "kernary_conformance"])?;
        rustc.arg(format!("--extern=thread_backend={}", library.display())).args(options);
        rustc
            .arg("--crate-name=program")
            .arg("--out-dir")
            .arg(built.path())
            .arg(folder.join(source))
            .run()?;
        Ok(command(built.path().join("program"), ""))
    };
    program("tests/conformance.rs", &["--test"])?.arg("--nocapture").run()?;
    program("examples/calls.rs", &[])?.read()
}

/// As a user builds it.
pub fn check_with_cargo() -> Result<()> {
    let folder = root().join(CRATE);
    // The workspace's versions of other crates are already downloaded.
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Workspace::read()?.side_cargo("build --all-targets").current_dir(&folder).run()
}
