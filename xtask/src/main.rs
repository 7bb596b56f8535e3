//! The workspace's chores. They drive the `kernary` program and link no backend, so they build in seconds.

mod answers;
mod builds;
mod checklist;
mod installs;
mod process;
mod program;
mod support;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::process::Run;
use crate::program::Program;

/// The chores of kernary's workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check that this machine can, and list those that it cannot
    Test(test::Args),
    /// Run the conformance suite on one device, which must be present
    TestBackend {
        /// A backend or a device, such as `cpu`, `cuda` or `cuda:1`
        name: String,
        /// Words that must all occur in a case's line, and any option of `kernary test`
        #[arg(allow_hyphen_values = true)]
        filter: Vec<String>,
    },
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
        Task::TestBackend { name, filter } => {
            Program::build()?.command().args(["test", "--device", &name]).args(filter).run()
        }
        Task::SupportMatrix { check: true } => support::check(&Program::build()?),
        Task::SupportMatrix { check: false } => support::write(&Program::build()?),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
