//! Tests that `cargo test` leaves out, since they need more than Rust.
//!
//! They are built by selecting the whole workspace, which reuses what `cargo test --workspace` built. One package
//! alone would get other features of its dependencies.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Artifacts, Run, cargo, command, say};

/// Those in `tests/{name}` of any package. `filter` is for the test programs.
pub fn in_tests(name: &str, filter: &str) -> Command {
    cargo(&format!("test --quiet --workspace --test {name} -- --ignored {filter}"))
}

/// Those within one package's library.
pub fn in_library(package: &str, filter: &str) -> Result<Command> {
    let tests = Artifacts::of(&mut cargo("test --quiet --no-run --workspace --lib"))?
        .program(&package.replace('-', "_"))?;
    Ok(command(tests, &format!("--quiet --ignored {filter}")))
}

/// Fails unless some test ran, so that renaming one cannot drop it unseen.
pub fn run(command: &mut Command) -> Result<()> {
    let output = command.read().inspect(|output| say(output.trim_end()))?;
    let ran = |line: &str| line.starts_with("test result: ok.") && !line.contains(" 0 passed");
    ensure!(output.lines().any(ran), "no ignored test was selected");
    Ok(())
}
