//! rustdoc's JSON, from a stable toolchain.
//!
//! It needs `RUSTC_BOOTSTRAP`, which build scripts watch: given to cargo, it would rebuild every dependency. So
//! cargo is told that this program is rustdoc, and this program sets the variable for the real one.

use std::env;
use std::process::{Command, ExitCode};

use anyhow::Result;

const MARK: &str = "XTASK_IS_RUSTDOC";

pub fn with_json_output() -> Command {
    let mut rustdoc = Command::new("rustdoc");
    rustdoc
        .args(["-Zunstable-options", "--output-format=json", "--cap-lints=allow"])
        .env("RUSTC_BOOTSTRAP", "1");
    rustdoc
}

pub fn stand_in_for_it(cargo: &mut Command) -> Result<&mut Command> {
    Ok(cargo.env("RUSTDOC", env::current_exe()?).env(MARK, "1").env_remove("RUSTDOCFLAGS"))
}

/// Runs rustdoc, if cargo started this program in its place.
pub fn run_if_asked() -> Option<ExitCode> {
    env::var_os(MARK)?;
    let status = with_json_output().args(env::args_os().skip(1)).status();
    let status = status.inspect_err(|error| eprintln!("error: cannot start rustdoc: {error}"));
    Some(if status.is_ok_and(|status| status.success()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
