//! `kernary bench`.

mod against;
mod difference;
mod noise;
mod shape;
mod survey;
mod table;
mod workload;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kernary::backend::DeviceKind;
use kernary::{Device, Error};
use regex_lite::Regex;
use serde::Serialize;

use self::noise::Noise;
pub use self::survey::survey;
use self::table::Benchmark;
use self::workload::Timing;
use crate::kind;
use crate::output::{JSON_VERSION, OutputFile, Progress};

#[derive(clap::Args)]
pub struct Args {
    /// The device to time, such as `cpu` or `cuda:0`
    #[arg(long, value_name = "D")]
    device: String,
    /// A regular expression, searched for in "OP SHAPE", such as 'norm.fwd ' or '^fp6_gemm m(1|16)n'
    filter: Option<Regex>,
    /// Time these shapes instead of the default ones, for each op that spells its shapes that way
    #[arg(long, value_name = "SHAPE,..", value_delimiter = ',')]
    shape: Vec<String>,
    /// Time the current policy and the one in this file in turn, and flag each difference beyond the noise
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Also write the results to this file; benches/targets.py reads those made without --against
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Print the problems without timing them
    #[arg(long, conflicts_with_all = ["json", "against"])]
    list: bool,
}

#[derive(Clone)]
struct Problem {
    benchmark: &'static Benchmark,
    is_ceiling: bool,
    shape: String,
    dims: Vec<usize>,
}

impl Problem {
    fn new(benchmark: &'static Benchmark, shape: String) -> Option<Self> {
        Some(Self { benchmark, is_ceiling: false, dims: benchmark.shapes.parse(&shape)?, shape })
    }

    fn ceiling(benchmark: &'static Benchmark, on_cpu: bool) -> Result<Self> {
        let shape = benchmark.shapes.defaults(on_cpu).pop();
        let problem =
            shape.and_then(|shape| Self::new(benchmark, shape)).context("a ceiling has no default shape")?;
        Ok(Self { is_ceiling: true, ..problem })
    }

    fn name(&self) -> String {
        format!("{} {}", self.benchmark.op, self.shape)
    }
}

/// The start of either kind of report.
#[derive(Serialize)]
struct Heading<'a> {
    version: u32,
    device: &'a str,
    kind: &'static str,
    kernary: &'static str,
}

impl<'a> Heading<'a> {
    fn of(device: &'a Device) -> Self {
        let (kind, kernary) = (kind::name(device), env!("CARGO_PKG_VERSION"));
        Self { version: JSON_VERSION, device: &device.info().model, kind, kernary }
    }
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    heading: Heading<'a>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    op: &'static str,
    shape: String,
    peer: &'static str,
    us: f64,
    timing: &'static str,
    replays: usize,
    dtype: &'static str,
    kernels: Vec<&'static str>,
    scratch_mib: f64,
    bytes: u64,
    flops: u64,
    limit: Option<&'static str>,
    share: Option<f64>,
    grade: Option<&'static str>,
    estimate_us: Option<f64>,
}

/// Bytes and operations per microsecond, where they have been measured.
#[derive(Default)]
struct Ceilings {
    copy: Option<f64>,
    gemm: Option<f64>,
}

impl Ceilings {
    /// The ceiling that bounds a problem, and the share of it that was reached.
    fn share(&self, timing: &Timing) -> Option<(&'static str, f64)> {
        let moving = timing.cost.bytes / self.copy?;
        let multiplying = if timing.cost.flops > 0.0 { timing.cost.flops / self.gemm? } else { 0.0 };
        Some(if multiplying > moving {
            ("gemm", multiplying / timing.us)
        } else {
            ("copy", moving / timing.us)
        })
    }
}

pub fn run(args: &Args) -> Result<bool> {
    let file = args.json.as_deref().map(OutputFile::new).transpose()?;
    if let Some((file, against)) = file.as_ref().zip(args.against.as_ref()) {
        file.require_distinct(against)?;
    }
    let device = kernary::open(&args.device)?;
    let on_cpu = is_on_cpu(&device);
    let selected = select(args, on_cpu)?;
    if args.list {
        let names: Vec<_> = selected.iter().map(Problem::name).collect();
        crate::output::print(names.join("\n"))?;
        return Ok(true);
    }
    let is_stand_in = device.info().kind == DeviceKind::StandIn;
    ensure!(!is_stand_in, "{device} is a stand-in, whose timings would mean nothing");
    if let Some(path) = &args.against {
        return against::run(&device, path, &selected, on_cpu, file);
    }

    let (mut session, mut progress) = (Session::new(&device)?, Progress::new());
    progress.print(format_args!("{}\n{}", kind::marked(&device), Session::heading()))?;
    let problems = with_ceilings(&selected, on_cpu)?;
    for (done, problem) in problems.iter().enumerate() {
        progress.show(done, problems.len(), &problem.name());
        progress.print(session.time(problem))?;
    }

    let Session { rows, failed, skipped, .. } = session;
    progress.finish(format!("{} timed, {failed} failed, {skipped} skipped", rows.len()))?;
    let any_timed =
        selected.iter().any(|p| rows.iter().any(|row| row.op == p.benchmark.op && row.shape == p.shape));
    if let Some(file) = file {
        file.write_json(&Report { heading: Heading::of(&device), rows })?;
    }
    Ok(failed == 0 && any_timed)
}

/// The problems that the others are held against, and then those others.
fn with_ceilings(selected: &[Problem], on_cpu: bool) -> Result<Vec<Problem>> {
    let mut problems = vec![Problem::ceiling(&table::COPY, on_cpu)?];
    if selected.iter().any(|problem| problem.benchmark.multiplies) {
        problems.push(Problem::ceiling(&table::GEMM, on_cpu)?);
    }
    let ceilings = Vec::from_iter(problems.iter().map(Problem::name));
    problems.extend(selected.iter().filter(|problem| !ceilings.contains(&problem.name())).cloned());
    Ok(problems)
}

fn is_on_cpu(device: &Device) -> bool {
    device.name() == "cpu" || device.info().kind == DeviceKind::Software
}

fn select(args: &Args, on_cpu: bool) -> Result<Vec<Problem>> {
    let wanted =
        |op: &str, shape: &str| args.filter.as_ref().is_none_or(|f| f.is_match(&format!("{op} {shape}")));
    let given: Vec<_> = args.shape.iter().map(|shape| shape.trim().to_owned()).collect();
    let (mut problems, mut seen) = (Vec::new(), BTreeSet::new());
    for benchmark in table::all() {
        let shapes = if given.is_empty() { benchmark.shapes.defaults(on_cpu) } else { given.clone() };
        let shapes = shapes.into_iter().filter(|shape| wanted(benchmark.op, shape));
        let fitting = shapes.filter_map(|shape| Problem::new(benchmark, shape));
        problems.extend(fitting.filter(|problem| seen.insert(problem.name())));
    }
    let known = || -> String {
        table::all().map(|b| format!("\n  {} {}", b.op, b.shapes.forms.join(" or "))).collect()
    };
    if let Some(shape) = given.iter().find(|shape| problems.iter().all(|problem| problem.shape != **shape)) {
        let max = shape::MAX_DIM;
        bail!(
            "the shape {shape:?} fits no selected benchmark; with numbers from 1 to {max}, they are:{}",
            known()
        );
    }
    ensure!(
        !problems.is_empty(),
        "the filter matches no benchmark (it is a regular expression, so write `\\+` for `+`); they are:{}",
        known()
    );
    Ok(problems)
}

/// Whether the device only cannot take the problem, which is no failure.
fn is_skip(error: &Error) -> bool {
    matches!(error, Error::OutOfMemory { .. } | Error::Unsupported { .. })
}

struct Session<'a> {
    device: &'a Device,
    on_cpu: bool,
    noise: Noise,
    ceilings: Ceilings,
    rows: Vec<Row>,
    failed: usize,
    skipped: usize,
}

impl<'a> Session<'a> {
    fn new(device: &'a Device) -> Result<Self> {
        let (ceilings, rows, failed, skipped) = Default::default();
        Ok(Self {
            device,
            on_cpu: is_on_cpu(device),
            noise: Noise::new(device)?,
            ceilings,
            rows,
            failed,
            skipped,
        })
    }

    fn heading() -> String {
        format!(
            "{:<32} {:<18} {:>10} {:>13} {:>12} {:>11}  kernel",
            "op", "shape", "µs", "rate", "share", "scratch MiB"
        )
    }

    /// Times a problem, and gives its line.
    fn time(&mut self, problem: &Problem) -> String {
        let Problem { benchmark, is_ceiling, shape, dims } = problem;
        let dtype = benchmark.dtype(self.on_cpu);
        let timing = workload::time(self.device, &mut self.noise, benchmark.build, dtype, dims, self.on_cpu);
        let result = match timing {
            Ok(timing) => {
                match (is_ceiling, timing.cost) {
                    (false, _) => {}
                    (true, cost) if cost.flops > 0.0 => self.ceilings.gemm = Some(cost.flops / timing.us),
                    (true, cost) => self.ceilings.copy = Some(cost.bytes / timing.us),
                }
                let share = self.ceilings.share(&timing);
                let line = describe(&timing, share);
                self.rows.push(Row {
                    op: benchmark.op,
                    shape: shape.clone(),
                    peer: "kernary",
                    us: rounded(timing.us),
                    timing: if timing.in_graph { "graph" } else { "loop" },
                    replays: timing.replays,
                    dtype: dtype.name(),
                    scratch_mib: rounded(mib(timing.scratch_bytes)),
                    bytes: timing.cost.bytes as u64,
                    flops: timing.cost.flops as u64,
                    limit: share.map(|(limit, _)| limit),
                    share: share.map(|(_, share)| rounded(share)),
                    grade: timing.forecast.grade.map(kernary::Grade::name),
                    estimate_us: timing.forecast.time.map(|time| rounded(time.as_secs_f64() * 1e6)),
                    kernels: timing.kernels,
                });
                line
            }
            Err(error) if is_skip(&error) => {
                self.skipped += 1;
                format!("skipped: {error}")
            }
            Err(error) => {
                self.failed += 1;
                format!("FAILED: {error}")
            }
        };
        format!("{:<32} {shape:<18} {result}", benchmark.op)
    }
}

fn describe(timing: &Timing, share: Option<(&str, f64)>) -> String {
    let Timing { us, cost, .. } = timing;
    let rate = match share {
        Some(("gemm", _)) if cost.flops / us < 1e6 => format!("{:.1} GFLOP/s", cost.flops / us / 1e3),
        Some(("gemm", _)) => format!("{:.1} TFLOP/s", cost.flops / us / 1e6),
        _ => format!("{:.1} GB/s", cost.bytes / us / 1e3),
    };
    let share = share.map_or("-".into(), |(limit, share)| format!("{:.0}% of {limit}", share * 100.0));
    let (scratch, kernels) = (mib(timing.scratch_bytes), timing.kernels.join(" + "));
    format!("{us:>10.2} {rate:>13} {share:>12} {scratch:>11.2}  {kernels}")
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
