//! `cargo xtask test`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::checklist::Checklist;
use crate::process::{self, Run, cargo, command};
use crate::program::{Backend, Machine, Program};
use crate::{answers, builds, installs, support};

#[derive(clap::Args)]
pub struct Args {
    /// Add the full tier and its variants, builds with each feature alone, and installs outside the checkout
    #[arg(long)]
    full: bool,
    /// Fail if a check cannot run for want of anything but a GPU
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
    if let Some((program, train, machine)) = list.prepare("build the program and the example", build) {
        let tier = if args.full { "full" } else { "quick" };
        list.check("docs/support.md is current", || support::check(&program));
        for backend in &machine.backends {
            test_devices(&mut list, &program, &train, backend, tier);
        }
        compile_with_nvrtc(&mut list, &program, &machine, tier);
    }
    list.optional("portable kernels compile with hipRTC", find_hiprtc(), compile_with_hiprtc);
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
    tool("rustfmt", cargo("fmt --version"), advice, vec![cargo("fmt --all --check")]);
    let ruff = vec![command("ruff", "check"), command("ruff", "format --diff")];
    tool("ruff", command("ruff", "--version"), "run `pip install ruff`", ruff);
    tool("mypy", command("mypy", "--version"), "run `pip install mypy`", vec![command("mypy", "")]);
    let clippy = cargo("clippy --workspace --all-targets -- -D warnings");
    tool("clippy", cargo("clippy --version"), "run `rustup component add clippy`", vec![clippy]);
    list.check("rustdoc", || cargo("doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings").run());
}

fn build() -> Result<(Program, PathBuf, Machine)> {
    // Selecting the whole workspace resolves features as `cargo test` did, so little is built twice.
    let [program, train] =
        process::build("--workspace --exclude xtask --bins --examples", ["kernary", "train"])?;
    let program = Program(program);
    let machine = program.machine()?;
    Ok((program, train, machine))
}

fn test_devices(list: &mut Checklist, program: &Program, train: &Path, backend: &Backend, tier: &str) {
    let all_of = |name: &str| format!("the {tier} tier, the recorded answers and training on {name}");
    for error in &backend.errors {
        if backend.name == "cpu" {
            list.check(&all_of("cpu"), || bail!("{error}"));
        } else {
            list.no_hardware(&all_of(&backend.name), error);
        }
    }
    for device in &backend.devices {
        let name = &device.name;
        if let Some(handicap) = &device.handicap {
            list.missing(&all_of(name), handicap);
            continue;
        }
        list.check(&format!("the {tier} tier on {name}"), || {
            program.command().args(["test", "--tier", tier, "--device", name]).run()
        });
        list.check(&format!("the recorded answers on {name}"), || answers::check(program, name));
        list.check(&format!("a few steps of the train example on {name}"), || {
            command(train, "--steps 20 --device").arg(name).run()
        });
    }
}

fn compile_with_nvrtc(list: &mut Checklist, program: &Program, machine: &Machine, tier: &str) {
    let cuda = machine.backends.iter().find(|backend| backend.name == "cuda");
    match cuda.and_then(|backend| backend.compiler.as_ref()) {
        Some(compiler) if compiler.available => {
            for target in machine.targets.iter().filter(|target| target.starts_with("sm_")) {
                list.check(&format!("the {tier} tier's kernels compile for {target}"), || {
                    cold(program.command().args(["compile", "--tier", tier, "--target", target])).map(drop)
                });
            }
        }
        compiler => list.missing(
            "CUDA kernels compile for each target",
            compiler.map_or("the program has no CUDA backend", |compiler| &compiler.description),
        ),
    }
}

/// Runs with an empty kernel cache, so that everything is compiled. Prints and returns the output.
fn cold(command: &mut Command) -> Result<String> {
    let cache = tempfile::tempdir()?;
    command.env("KERNARY_CACHE_DIR", cache.path()).read().inspect(|output| print!("{output}"))
}

fn find_hiprtc() -> Result<(), &'static str> {
    let folders = std::env::var_os("KERNARY_LIBRARY_PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders).any(|folder| folder.join("libhiprtc.so.6").is_file());
    found.then_some(()).ok_or("add the folder of ROCm 6's libhiprtc.so.6 to KERNARY_LIBRARY_PATH")
}

fn compile_with_hiprtc() -> Result<()> {
    let output = cold(&mut cargo("test --package kernary-simt --test hiprtc -- --ignored"))?;
    let ran = |line: &str| line.starts_with("test result: ok.") && !line.contains(" 0 passed");
    ensure!(output.lines().any(ran), "kernary-simt has no ignored test with `hiprtc` in its name");
    Ok(())
}
