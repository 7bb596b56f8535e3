//! Running other programs.

use std::ffi::OsStr;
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
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).collect();
        let line = words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        let output =
            self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{line}`"))?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if !output.status.success() {
            print!("{text}");
        }
        ensure!(output.status.success(), "`{line}` ended with {}", output.status);
        Ok(text)
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

/// Runs cargo with `args`, and returns where it put each of the named programs.
pub fn build<const N: usize>(args: &str, names: [&str; N]) -> Result<[PathBuf; N]> {
    programs(&mut cargo(args), names)
}

/// The same for a command of cargo's that is already set up.
pub fn programs<const N: usize>(cargo: &mut Command, names: [&str; N]) -> Result<[PathBuf; N]> {
    #[derive(Deserialize)]
    struct Message {
        target: Target,
        executable: PathBuf,
    }
    #[derive(Deserialize)]
    struct Target {
        name: String,
    }
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    let built: Vec<Message> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let mut paths = names.map(|_| PathBuf::new());
    for (path, name) in paths.iter_mut().zip(names) {
        let found = built.iter().find(|message| message.target.name == name);
        path.clone_from(&found.with_context(|| format!("cargo built no program called {name}"))?.executable);
    }
    Ok(paths)
}
