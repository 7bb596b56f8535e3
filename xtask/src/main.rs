//! The workspace's chores. They drive the `kernary` program and link no backend, so they build in seconds.

mod answers;
mod builds;
mod checklist;
mod devices;
mod endurance;
mod examples;
mod guide;
mod ignored;
mod installs;
mod mpi;
mod nvrtc;
mod process;
mod program;
mod python;
mod released;
mod rocm;
mod semver;
mod stand_ins;
mod subject;
mod support;
mod test;
mod training;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::program::Program;

/// The chores of kernary's workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check that this machine can, and list those that it cannot
    Test(test::Args),
    /// Run the conformance suite on one device, which must be present, or on a stand-in
    TestBackend(devices::Args),
    /// Run everything on a card, for a report from its owner
    Report {
        /// A backend or a device, such as `rocm`, `hpu` or `cuda:1`
        name: String,
    },
    /// Fail if the working tree breaks the public interface of a commit
    Semver {
        /// The commit, such as the tag of the last release
        rev: String,
    },
    /// Write the examples of the released commit's docs to tests/data
    ReleasedExamples,
    /// Build the stand-in for a vendor's library, and print the variables that select it
    StandIn(stand_ins::Args),
    /// Generate docs/support.md
    SupportMatrix {
        /// Write nothing, and fail if the page is stale
        #[arg(long)]
        check: bool,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Test(args) => test::run(&args),
        Task::TestBackend(args) => devices::test_backend(&args),
        Task::Report { name } => devices::report(&name),
        Task::Semver { rev } => semver::check(&rev),
        Task::ReleasedExamples => released::write(),
        Task::StandIn(args) => stand_ins::print_variables(&args),
        Task::SupportMatrix { check: true } => support::check(&Program::build()?),
        Task::SupportMatrix { check: false } => support::write(&Program::build()?),
    }
}

fn main() -> ExitCode {
    if let Some(code) = semver::rustdoc::run_if_asked() {
        return code;
    }
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
