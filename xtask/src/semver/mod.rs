//! `cargo xtask semver`: whether the working tree keeps all that a commit promised. Version numbers play no part.
//!
//! It builds the commit and the working tree in `target/semver`, and compares:
//!
//! | Part | Must stay | Must not appear |
//! | --- | --- | --- |
//! | Each published library of the workspace, with default features | Features; documented items and re-exports, with their signatures, fields, trait implementations and auto traits; the numbers of plain variants | A required trait item; a field or variant of an exhaustive type |
//! | The program | Commands, arguments and flags, with their defaults and listed values | A required argument or flag |
//! | The ops | Each slot's index, name, kind, default, domain and choices; the dtypes of each op's data | A required slot |
//! | The Python package | The names in each `__all__`, public members and bases; the names, order and defaults of parameters | A required parameter |
//!
//! Any change to a Rust signature but a parameter's name counts, even one that accepts more. It does not see
//! `kernary-hip-rs`, hidden items, what the `op` attribute accepts, behaviour, the values of other constants, the
//! dtypes of an op's other slots, JSON fields, policy keys or file formats.

mod checkout;
mod commands;
mod interface;
mod ops;
mod rust;
mod rust_text;
pub mod rustdoc;

use anyhow::{Context, Result, ensure};

use self::checkout::Checkout;
use self::interface::Interface;
use crate::process::{Artifacts, Run, command};
use crate::program::Program;
use crate::python;

const PARTS: [&str; 4] = ["Rust", "the program", "the ops", "Python"];

pub fn check(revision: &str) -> Result<()> {
    let commit = command("git", "rev-parse --quiet --verify --end-of-options")
        .arg(format!("{revision}^{{commit}}"))
        .read()
        .ok()
        .with_context(|| format!("{revision:?} is not a commit of this checkout"))?;
    ensure!(python::python("--version").works(), "it needs python3, or a Python in KERNARY_TEST_PYTHON");

    let checkout = Checkout::open()?;
    let working_tree = checkout.snapshot_working_tree()?;
    let before = read(&checkout, commit.trim()).with_context(|| format!("cannot read {revision}"))?;
    let after = read(&checkout, &working_tree).context("cannot read the working tree")?;

    let mut total = 0;
    for (part, (before, after)) in PARTS.iter().zip(before.iter().zip(&after)) {
        ensure!(!before.is_empty(), "found nothing public in {part} at {revision}");
        let breaks = before.breaks_in(after);
        println!("{part}: {} facts compared, {} broken", before.len(), breaks.len());
        breaks.iter().for_each(|line| println!("  {line}"));
        total += breaks.len();
    }
    ensure!(total == 0, "the working tree is not compatible with {revision}");
    Ok(())
}

/// One interface for each of [`PARTS`].
fn read(checkout: &Checkout, tree: &str) -> Result<[Interface; 4]> {
    checkout.switch_to(tree)?;
    checkout.add_file(ops::PROBE_PATH, ops::PROBE)?;
    // With an example in the selection, dependencies have the features that `cargo xtask test` built them with.
    let selection = format!("--workspace --example {}", ops::PROBE_NAME);
    let mut build = checkout.cargo(&format!("build {selection} --bin kernary"));
    let built = Artifacts::of(&mut build)?;
    let (program, probe) = (Program::among(&built)?, built.program(ops::PROBE_NAME)?);
    let mut names = python::python("-c");
    names.arg(include_str!("python_names.py")).arg(checkout.source().join(python::PACKAGE).join("python"));
    Ok([
        rust::read(checkout, &selection)?,
        commands::read(&program)?,
        ops::read(&probe, &program)?,
        names.arg("kernary").read_json()?,
    ])
}
