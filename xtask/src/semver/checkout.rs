//! A private checkout under `target/semver`, which holds one revision at a time.
//!
//! A switch rewrites only the files that differ, so cargo rebuilds only the crates that do.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::builds::Workspace;
use crate::process::{Run, cargo, command};

/// Crates with loops that the workspace's profile optimizes. Here nothing runs them.
const OPTIMIZED: [&str; 5] =
    ["kernary", "kernary-collective", "kernary-conformance", "kernary-core", "kernary-cpu"];

pub struct Checkout {
    folder: PathBuf,
    shared_target: PathBuf,
    _lock: File,
}

impl Checkout {
    pub fn open() -> Result<Self> {
        let shared_target = Workspace::read()?.target_directory;
        let folder = shared_target.join("semver");
        fs::create_dir_all(folder.join("source"))?;
        let lock = File::create(folder.join("lock"))?;
        lock.try_lock().context("another `cargo xtask semver` is running")?;
        Ok(Self { folder, shared_target, _lock: lock })
    }

    pub fn source(&self) -> PathBuf {
        self.folder.join("source")
    }

    pub fn target(&self) -> PathBuf {
        self.folder.join("target")
    }

    /// A git tree of the files as they are now, new ones too. The user's index is not touched.
    pub fn snapshot_working_tree(&self) -> Result<String> {
        let scratch = tempfile::tempdir()?;
        let git = |args| command("git", args).env("GIT_INDEX_FILE", scratch.path().join("index")).read();
        git("read-tree HEAD")?;
        git("add --all")?;
        Ok(git("write-tree")?.trim().into())
    }

    pub fn switch_to(&self, tree: &str) -> Result<()> {
        (command("git", "read-tree --reset -u").arg(tree))
            .envs([("GIT_INDEX_FILE", self.folder.join("index")), ("GIT_WORK_TREE", self.source())])
            .run()?;
        // Cargo tells workspace members apart by version and relative path. With the same version, these would
        // overwrite the real crates in the shared folder, and pass for them.
        let manifest = self.source().join("Cargo.toml");
        let text = fs::read_to_string(&manifest)?;
        let line = text.lines().find(|line| line.starts_with("version = \""));
        let line = line.context("the workspace's manifest has no version")?;
        let marked = format!("{}+semver\"", line.trim_end().trim_end_matches('"'));
        Ok(fs::write(manifest, text.replacen(line, &marked, 1))?)
    }

    pub fn add_file(&self, path: &str, text: &str) -> Result<()> {
        let path = self.source().join(path);
        if fs::read_to_string(&path).ok().as_deref() != Some(text) {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, text)?;
        }
        Ok(())
    }

    /// Cargo in this checkout. From Rust 1.91 on, it shares the workspace's builds of dependencies.
    pub fn cargo(&self, args: &str) -> Command {
        let mut cargo = cargo(args);
        cargo.current_dir(self.source());
        cargo.env("CARGO_TARGET_DIR", self.target()).env("CARGO_BUILD_BUILD_DIR", &self.shared_target);
        for name in OPTIMIZED {
            cargo.arg("--config").arg(format!("profile.dev.package.{name}.opt-level=0"));
        }
        cargo
    }
}
