//! A new process that runs two kernels, checks their results, and reports what that took.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fmt};

use kernary::ops::{RmsNorm, Softmax};
use kernary::policy::{self, Overrides};

use crate::runner::{Fallible, this_program_as};
use crate::subject;

pub const WORKER: &str = "cache worker";
/// If set, the worker opens its device and then waits for the end of its input.
const GATED: &str = "ENDURANCE_GATED";
/// If set, the worker keeps the check on first use, whose verdicts and compiles would blur the counts.
pub const CHECKED: &str = "ENDURANCE_CHECKED";
const SHAPE: [usize; 2] = [4, 1024];

pub struct Report {
    pub compiles: usize,
    /// From `open` returning to the first norm's result on the host.
    pub first_result: Duration,
    pub is_emulated: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.compiles, self.first_result.as_micros(), self.is_emulated)
    }
}

impl Report {
    pub fn of(worker: Child) -> Fallible<Self> {
        let output = worker.wait_with_output()?;
        let text = String::from_utf8(output.stdout)?;
        let words = Vec::from_iter(text.split_whitespace());
        let (true, [.., compiles, micros, is_emulated]) = (output.status.success(), &words[..]) else {
            return Err(format!("a worker ended with {}", output.status).into());
        };
        let first_result = Duration::from_micros(micros.parse()?);
        Ok(Self { compiles: compiles.parse()?, first_result, is_emulated: is_emulated.parse()? })
    }
}

pub fn command(cache: &Path) -> Command {
    let mut command = this_program_as(WORKER);
    command.env("KERNARY_CACHE_DIR", cache);
    command
}

pub fn run(cache: &Path) -> Fallible<Report> {
    Report::of(command(cache).spawn()?)
}

/// Lets all go at the same moment, once each has its device.
pub fn race(cache: &Path, count: usize) -> Fallible<Vec<Report>> {
    let spawn = |_| command(cache).env(GATED, "1").stdin(Stdio::piped()).spawn();
    let mut workers = (0..count).map(spawn).collect::<io::Result<Vec<_>>>()?;
    for stdout in workers.iter_mut().filter_map(|worker| worker.stdout.as_mut()) {
        BufReader::new(stdout).read_line(&mut String::new())?;
    }
    workers.iter_mut().for_each(|worker| worker.stdin = None);
    workers.into_iter().map(Report::of).collect()
}

/// Every backend logs its compiles.
struct Compiles(AtomicUsize);

impl log::Log for Compiles {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("kernary")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) && record.args().to_string().contains("compiling ") {
            self.0.fetch_add(1, SeqCst);
        }
    }

    fn flush(&self) {}
}

pub fn work() -> Fallible<()> {
    static COMPILES: Compiles = Compiles(AtomicUsize::new(0));
    log::set_logger(&COMPILES).map_err(|error| error.to_string())?;
    log::set_max_level(log::LevelFilter::Debug);
    let data = Vec::from_iter((0..SHAPE[0] * SHAPE[1]).map(|at| (at % 11) as f32 - 5.0));

    let (name, mut overrides) = (subject::name(), Overrides::from_env()?);
    if env::var_os(CHECKED).is_none() {
        overrides = overrides.set(name.split(':').next().unwrap_or_default(), "first_use_check", "never");
    }
    let device = policy::open_with(&name, &overrides)?;
    let opened = Instant::now();
    if env::var_os(GATED).is_some() {
        println!("ready");
        io::read_to_string(io::stdin())?;
    }
    let x = device.upload(&data, &SHAPE)?;
    let mut y = device.zeros(x.layout())?;
    device.run(RmsNorm::new(&x, &mut y))?;
    let normalized = device.download(&y)?;
    let first_result = opened.elapsed();

    let mean_square = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32;
    assert_rows(&normalized, &data, |x| x, |row| mean_square(row).sqrt());
    device.run(Softmax::new(&x, &mut y))?;
    assert_rows(&device.download(&y)?, &data, f32::exp, |row| row.iter().map(|x| x.exp()).sum());
    let is_emulated = subject::is_emulated(&device);
    println!("{}", Report { compiles: COMPILES.0.load(SeqCst), first_result, is_emulated });
    Ok(())
}

fn assert_rows(found: &[f32], data: &[f32], numerator: fn(f32) -> f32, divisor: impl Fn(&[f32]) -> f32) {
    for (found, row) in found.chunks(SHAPE[1]).zip(data.chunks(SHAPE[1])) {
        let divisor = divisor(row);
        for (found, expected) in found.iter().zip(row.iter().map(|&x| numerator(x) / divisor)) {
            assert!((found - expected).abs() <= 1e-3 * expected.abs(), "found {found}, expected {expected}");
        }
    }
}
