//! Running other programs.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The root of the workspace.
pub fn root() -> PathBuf {
    // Cargo's value at run time wins, since a checkout can move without this program being rebuilt.
    let xtask = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().expect("xtask lies within the workspace").into()
}

/// A program that starts in the root, with `args` split at spaces.
pub fn command(program: impl AsRef<OsStr>, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace()).current_dir(root());
    command
}

pub fn cargo(args: &str) -> Command {
    command(std::env::var_os("CARGO").unwrap_or("cargo".into()), args)
}

thread_local!(static LOG: RefCell<Option<File>> = const { RefCell::new(None) });

/// Runs `work`, and also returns what it [said](say) and what its programs printed.
pub fn logged<T>(work: impl FnOnce() -> T) -> io::Result<(T, String)> {
    let (mut log, mut bytes) = (tempfile::tempfile()?, Vec::new());
    LOG.set(Some(log.try_clone()?));
    let result = work();
    LOG.take();
    log.rewind()?;
    log.read_to_end(&mut bytes)?;
    Ok((result, String::from_utf8_lossy(&bytes).into_owned()))
}

/// Prints a line of a check.
pub fn say(line: impl Display) {
    if !LOG.with_borrow(|log| log.as_ref().is_some_and(|mut log| writeln!(log, "{line}").is_ok())) {
        println!("{line}");
    }
}

/// Where a check's programs print.
pub fn sink() -> io::Result<Stdio> {
    LOG.with_borrow(|log| log.as_ref().map_or(Ok(Stdio::inherit()), |log| log.try_clone().map(Stdio::from)))
}

pub trait Run {
    /// Fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, returning its standard output.
    fn read(&mut self) -> Result<String>;
    /// Whether the program exists and succeeds. Nothing is printed.
    fn works(&mut self) -> bool;

    fn read_json<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.read()?)?)
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(sink()?).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).collect();
        let line = words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        let output = self.stderr(sink()?).output().with_context(|| format!("cannot start `{line}`"))?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if !output.status.success() {
            say(text.trim_end());
        }
        ensure!(output.status.success(), "`{line}` ended with {}", output.status);
        Ok(text)
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

/// What a command of cargo's built, or found built.
pub struct Artifacts(Vec<Artifact>);

#[derive(Deserialize)]
struct Artifact {
    target: Target,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

impl Artifacts {
    pub fn of(cargo: &mut Command) -> Result<Self> {
        let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
        Ok(Self(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Artifact> {
        self.0.iter().filter(move |artifact| artifact.target.name == name)
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let found = self.named(name).find_map(|artifact| artifact.executable.clone());
        found.with_context(|| format!("cargo built no program called {name}"))
    }

    pub fn library(&self, name: &str, extension: &str) -> Result<PathBuf> {
        let mut files = self.named(name).flat_map(|artifact| &artifact.filenames);
        let found = files.find(|file| file.extension() == Some(extension.as_ref()));
        found.cloned().with_context(|| format!("cargo built no {extension} of {name}"))
    }

    /// rustc or rustdoc, for code that uses these `crates` as they were built. That spares a second build of them.
    pub fn compiler(&self, program: &str, crates: &[&str]) -> Result<Command> {
        let mut compiler = command(program, "--edition=2024");
        // Cargo links only the libraries that it was asked for, such as kernary's, out of their common folder.
        let dependency = self.library("half", "rlib")?;
        compiler.arg(format!("-Ldependency={}", dependency.with_file_name("").display()));
        for name in crates {
            compiler.arg(format!("--extern={name}={}", self.library(name, "rlib")?.display()));
        }
        Ok(compiler)
    }
}
