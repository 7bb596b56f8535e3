//! `cargo xtask test`.

use std::process::Command;

use anyhow::Result;

use crate::checklist::Checklist;
use crate::devices::{self, Suite};
use crate::process::{Run, cargo, command};
use crate::program::{Machine, Program};
use crate::training::Training;
use crate::{builds, endurance, guide, installs, mpi, nvrtc, python, rocm, stand_ins, support};

#[derive(clap::Args)]
pub struct Args {
    /// Add the full tier, every variant and stand-in, builds with each feature alone, and installs outside the checkout
    #[arg(long)]
    full: bool,
    /// Fail if a check cannot run for want of anything but a card, or what comes only with one
    #[arg(long)]
    strict: bool,
    /// Run only the checks with this text in their names, such as `answers` or `sm_90`
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut list = Checklist::new(args.strict, args.only.as_deref().unwrap_or_default());
    lint(&mut list);
    list.check("tests and doctests", || cargo("test --workspace --no-fail-fast").run());
    list.check("the backend of docs/backends.md conforms, outside the workspace", guide::check);
    let has_python = python::python("--version").works().then_some(()).ok_or("install python3");
    list.optional("the chart of speedups is current", has_python, || {
        python::python("benches/chart.py --check").run()
    });
    if let Some((program, training, machine)) = list.prepare("build the program and the example", build) {
        let tier = if args.full { "full" } else { "quick" };
        list.check("docs/support.md is current", || support::check(&program));
        let mut suite = Suite { program: &program, training, tier };
        for backend in &machine.backends {
            suite.on_devices(&mut list, backend);
            match &*backend.name {
                "cuda" => nvrtc::check(&mut list, &program, backend, args.full),
                "rocm" => rocm::check_runtime(&mut list, &program, backend),
                _ => {}
            }
        }
        // The full tier would take an interpreter hours, and many gigabytes.
        suite.tier = "quick";
        suite.on_stand_ins(&mut list, args.full);
        endurance::check(&mut list, &machine);
        // Last, since this builds the example again in the same place.
        mpi::check(&mut list, &mut suite.training);
    }
    list.optional(
        "each of Gaudi's vendor kernels singly, on the stand-in",
        stand_ins::find_tools("hpu"),
        || devices::try_vendor_kernels(&stand_in_setup::synapse::stand_in("gaudi2").variables()?),
    );
    rocm::check_on_stand_in(&mut list, args.full);
    rocm::check_code_objects(&mut list, args.full);
    rocm::check_declarations(&mut list, args.full);
    builds::check_cuda(&mut list);
    python::check(&mut list, args.full);
    if args.full {
        builds::check(&mut list);
        installs::check(&mut list);
    }
    list.finish()
}

fn lint(list: &mut Checklist) {
    let mut tool = |name, mut version: Command, advice, commands: Vec<Command>| {
        let present = if version.works() { Ok(()) } else { Err(advice) };
        list.optional(name, present, || commands.into_iter().try_for_each(|mut command| command.run()));
    };
    let advice = "run `rustup component add rustfmt`";
    let guide = cargo(&format!("fmt --check --manifest-path {}/Cargo.toml", guide::CRATE));
    tool("rustfmt", cargo("fmt --version"), advice, vec![cargo("fmt --all --check"), guide]);
    let ruff = vec![command("ruff", "check"), command("ruff", "format --diff")];
    tool("ruff", command("ruff", "--version"), "run `pip install ruff`", ruff);
    tool("mypy", command("mypy", "--version"), "run `pip install mypy`", vec![command("mypy", "")]);
    let clippy = cargo("clippy --workspace --all-targets -- -D warnings");
    tool("clippy", cargo("clippy --version"), "run `rustup component add clippy`", vec![clippy]);
    // With the examples, features resolve as they did for clippy, so no dependency is checked twice.
    list.check("rustdoc", || {
        cargo("doc --workspace --no-deps --lib --examples").env("RUSTDOCFLAGS", "-D warnings").run()
    });
}

fn build() -> Result<(Program, Training, Machine)> {
    let (program, train) = Program::build_with_example()?;
    let machine = program.machine()?;
    Ok((program, Training::new(train), machine))
}
