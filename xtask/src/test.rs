//! `cargo xtask test`.
//!
//! | Check | Needs | With `--full` |
//! | --- | --- | --- |
//! | rustfmt, clippy, ruff and mypy | Those tools | |
//! | rustdoc, the tests, and that support.md is current | | |
//! | The backend of `docs/backends.md` equals that page and conforms | | It builds with cargo, outside the workspace |
//! | The examples of the released commit's docs | | They equal that commit's |
//! | The chart of speedups is current | Python | |
//! | `cargo check` of the library, with no wgpu and no SDK, for Linux and macOS on Arm and Windows on x86-64 | Their standard libraries, in `rustc` or the one that `KERNARY_TEST_RUSTC` names | The whole workspace, but for the stand-ins |
//! | On every device: the quick tier, a fixed set of draws, the recorded answers, and 6 steps of the train example, whose losses must be within 0.01 bits a byte of the CPU's | | The full tier, and ten times the draws |
//! | The same on each wgpu adapter at WebGPU's baseline, with only the tier's f16 cases; the backend's own tests | An adapter; lavapipe will do | The full tier |
//! | The same on the stand-ins for Gaudi 2, gfx942 with rocBLAS and gfx1100 without; the backends' own tests there | Linux on x86-64, and g++ for HIP | Gaudi 3, the other two pairings for HIP, and products on its other targets |
//! | The endurance tests, on every device and one stand-in of each kind | | |
//! | With the feature `mpi`: clippy, and the communicator, the sharded optimizers and the train example with 1, 2 and 3 ranks | Open MPI and libclang | |
//! | Every kernel compiles for `sm_75` and `sm_90`, in the variants of the quick tier and the draws | NVRTC | The full tier, for every CUDA target |
//! | A covering set of kernels compiles to sound code objects for gfx942 and gfx1100 | hipRTC 6 and LLVM 22 in one prefix, whose `lib` is in `KERNARY_LIBRARY_PATH` | Every variant, for every AMD target |
//! | With no card, the real HIP runtime loads and `devices` explains | The same | |
//! | ROCm's declarations match AMD's headers | Include folders in `KERNARY_TEST_HEADERS`, and g++ | The hip-rs adapter builds, with libclang, and runs on the stand-in |
//! | mypy on the Python package. In a fresh environment, with the workspace's build of its extension, it runs the README's snippet and its tests | A Python with torch, transformers, peft, accelerate, TRL, pytest and mypy: `KERNARY_TEST_PYTHON`, or else `python3`. Some tests download SmolLM2-135M-Instruct | With maturin and pip: the wheel, the tests under DeepSpeed, the slow ones, which need instructlab-training, and the snippet from the sdist and from a git URL |
//! | | | Builds with each feature alone and with an unknown `nvcc`; the README's snippet and `cargo install` of the program, from packaged crates and from a git URL |

use std::num::NonZero;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;

use crate::checklist::Checklist;
use crate::devices::{self, Suite};
use crate::process::{Artifacts, Run, cargo, command};
use crate::program::{Machine, Program};
use crate::{builds, guide, installs, mpi, nvrtc, python, released, rocm, stand_ins, support};

#[derive(clap::Args)]
pub struct Args {
    /// Add the full tier, every variant, target and stand-in, builds with each feature alone, and installs outside the checkout
    #[arg(long)]
    full: bool,
    /// Fail if a check cannot run for want of anything but a card, or what comes only with one
    #[arg(long)]
    strict: bool,
    /// Run only the checks with this text in their names, such as `answers` or `sm_90`
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// How many checks run at a time. With 1, each prints as it goes
    #[arg(long, short, value_name = "N", default_value = "3")]
    jobs: NonZero<usize>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut list = Checklist::new(args.strict, args.only.as_deref().unwrap_or_default());
    if args.jobs.get() > 1 {
        list.overlap(args.jobs.get());
    }
    // These run beside the build, whose lock they do not need.
    lint(&mut list);
    python::check_types(&mut list);
    builds::check_portability(&mut list, args.full);
    if let Some((artifacts, suite, machine)) =
        list.prepare("build the libraries and the program", || build(args.full))
    {
        check_built(&mut list, Arc::new(artifacts), &suite, &machine, args.full);
    }
    list.stop_overlapping();
    if args.full {
        list.check("the released examples are those of their commit", released::check_fixtures);
        list.check("the backend of docs/backends.md builds with cargo", guide::check_with_cargo);
        python::check_installs(&mut list);
        builds::check(&mut list);
        installs::check(&mut list);
    }
    list.finish()
}

fn build(is_full: bool) -> Result<(Artifacts, Suite, Machine)> {
    // A stand-in is built alone when it is needed, and would be built twice.
    let artifacts = Program::build_with("--lib --exclude *-stand-in")?;
    let suite = Suite::new(&artifacts, is_full)?;
    let machine = suite.program.machine()?;
    Ok((artifacts, suite, machine))
}

/// The long checks that keep one core busy come first, so that the others fill the rest.
fn check_built(
    list: &mut Checklist,
    artifacts: Arc<Artifacts>,
    suite: &Suite,
    machine: &Machine,
    is_full: bool,
) {
    let devices = || {
        machine
            .backends
            .iter()
            .flat_map(|backend| backend.devices.iter().map(move |device| (&*backend.name, device)))
    };
    python::check_tests(list, artifacts.clone());
    list.check("tests and doctests", || cargo("test --workspace --no-fail-fast").run());
    devices()
        .filter(|(_, device)| !device.is_card())
        .for_each(|(backend, device)| suite.on_device(list, backend, device));
    let clippy = cargo("clippy --workspace --all-targets -- -D warnings");
    with_tool(list, "clippy", cargo("clippy --version"), "run `rustup component add clippy`", vec![clippy]);
    // With the examples, features resolve as they did for clippy, so no dependency is checked twice.
    list.check("rustdoc", || {
        cargo("doc --workspace --no-deps --lib --examples").env("RUSTDOCFLAGS", "-D warnings").run()
    });
    mpi::check(list, suite.training.clone());
    for backend in &machine.backends {
        suite.on_backend(list, backend);
        match &*backend.name {
            "cuda" => nvrtc::check(list, &suite.program, backend, is_full),
            "rocm" => rocm::check_runtime(list, &suite.program, backend),
            _ => {}
        }
    }
    suite.on_stand_ins(list);
    rocm::check_on_stand_in(list, is_full);
    rocm::check_code_objects(list, is_full);
    rocm::check_declarations(list, is_full);
    list.optional(
        "each of Gaudi's vendor kernels singly, on the stand-in",
        stand_ins::find_tools("hpu"),
        || devices::try_vendor_kernels(&stand_in_setup::synapse::stand_in("gaudi2").variables()?),
    );
    released::check(list, &artifacts);
    list.check("the backend of docs/backends.md conforms", move || guide::check(&artifacts));
    let program = suite.program.clone();
    list.check("docs/support.md is current", move || support::check(&program));

    // Checks on a card fill its memory and take its times.
    list.stop_overlapping();
    devices()
        .filter(|(_, device)| device.is_card())
        .for_each(|(backend, device)| suite.on_device(list, backend, device));
}

fn lint(list: &mut Checklist) {
    let advice = "run `rustup component add rustfmt`";
    let guide = cargo(&format!("fmt --check --manifest-path {}/Cargo.toml", guide::CRATE));
    with_tool(list, "rustfmt", cargo("fmt --version"), advice, vec![cargo("fmt --all --check"), guide]);
    let ruff = vec![command("ruff", "check"), command("ruff", "format --diff")];
    with_tool(list, "ruff", command("ruff", "--version"), "run `pip install ruff`", ruff);
    with_tool(
        list,
        "mypy",
        command("mypy", "--version"),
        "run `pip install mypy`",
        vec![command("mypy", "")],
    );
    let chart = vec![python::python("benches/chart.py --check")];
    with_tool(
        list,
        "the chart of speedups is current",
        python::python("--version"),
        "install python3",
        chart,
    );
}

fn with_tool(list: &mut Checklist, name: &str, mut version: Command, advice: &str, commands: Vec<Command>) {
    let present = if version.works() { Ok(()) } else { Err(advice) };
    list.optional(name, present, || commands.into_iter().try_for_each(|mut command| command.run()));
}
