//! The `kernary` program.

mod bench;
mod bundle;
mod devices;
mod doctor;
mod interruption;
mod kind;
mod ops;
mod output;
mod policy;
mod quantize;
mod query;
mod subject;
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use kernary::policy::Overrides;

/// Lists devices, tests and times kernary's kernels on them, replays case files, and quantizes models.
#[derive(Parser)]
#[command(name = "kernary", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Override the backends' defaults with this TOML file, instead of the one that KERNARY_POLICY names
    #[arg(long, value_name = "FILE", global = true, display_order = 100)]
    policy: Option<PathBuf>,
}

const AFTER_HELP: &str = "\
Examples:
  kernary doctor
  kernary devices
  kernary query --target sm_86 gemm 'a=bf16[512,4095]' 'b=bf16[4095,4096]'
  kernary ops --target sm_90
  kernary test --device cuda rms_norm bf16
  kernary bench --device cuda 'rms_norm' --shape 4096x5120
  kernary policy --target gaudi2
  kernary bench --device cuda --against flags.toml
  kernary replay failures.safetensors --device cpu
  kernary quantize model model-fp6

Environment:
  KERNARY_LIBRARY_PATH  Folders searched first for vendor libraries
  KERNARY_CACHE_DIR     Where compiled kernels are kept
  KERNARY_POLICY        The policy file
  KERNARY_RECORD        A file to which each distinct call is added
  KERNARY_BUNDLE        Kernels that were compiled from such a record
  RUST_LOG=debug        Log each problem, the kernel chosen and the refusals

Exit status: 0 on success, 1 on a failure, 2 for a command line that cannot be parsed.";

#[derive(Subcommand)]
enum Command {
    /// Check and time this machine's cards, and write a report that has nothing private in it
    Doctor(doctor::Args),
    /// Say which kernel would run one call, and how well
    Query(query::Args),
    /// List every backend, with its devices or the reason it has none
    Devices(devices::Args),
    /// Show the kernels for each op and dtype, on a device or a named target
    Ops(subject::ListingArgs),
    /// Show each setting in effect on a device or a named target, where it came from, and why the default is so
    Policy(subject::ListingArgs),
    /// Check a device's kernels against f64 oracles
    Test(suite::TestArgs),
    /// Time ops, against the copy bandwidth and matrix rate measured in the same run
    Bench(bench::Args),
    /// Run a case file and compare with its recorded outputs
    Replay(suite::ReplayArgs),
    /// Compile kernels with no device: those that the tests use, or a bundle of those in a record
    Compile(suite::CompileArgs),
    /// Store the linear layers of a model or a safetensors file in FP6
    Quantize(quantize::Args),
}

/// `Ok(false)` is a failure that the command's own output has explained.
fn run(cli: Cli) -> Result<bool> {
    let policy_file = cli.policy.clone().or_else(|| std::env::var_os("KERNARY_POLICY").map(PathBuf::from));
    if let Some(path) = policy_file.clone() {
        output::OutputFile::spare(path);
    }
    kernary::policy::install(cli.policy.map_or_else(Overrides::from_env, Overrides::read)?)?;
    match cli.command {
        Command::Doctor(args) => doctor::run(&args, policy_file.as_deref()),
        Command::Query(args) => query::run(&args),
        Command::Devices(args) => devices::run(&args).map(|()| true),
        Command::Ops(args) => args.run(ops::show).map(|()| true),
        Command::Policy(args) => args.run(policy::show).map(|()| true),
        Command::Test(args) => suite::test(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Replay(args) => suite::replay(&args),
        Command::Compile(args) => suite::compile(&args),
        Command::Quantize(args) => quantize::run(&args).map(|()| true),
    }
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).init();
    let succeeded = run(Cli::parse()).unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        false
    });
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
