//! `kernary bench --against`: two policies, timed in turn on two instances of one device.
//!
//! Each problem is timed in 32 pairs. In a pair, the two sides replay in turn up to 5 times, and each keeps its best.
//! After every 4 pairs both get new tensors, and the other side goes first. A problem is flagged if 28 pairs differ the
//! same way by more than 3%. Two equal policies do that by chance less than once in 50,000 problems, if the pairs are
//! independent. Both sides are in memory at once, so each may use three eighths of it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use kernary::policy::{self, Overrides};
use kernary::{Device, Error};
use serde::Serialize;

use super::difference::{Difference, PAIRS, Verdict};
use super::noise::Noise;
use super::workload::Prepared;
use super::{Heading, Problem, is_skip, rounded};
use crate::kind;
use crate::output::{OutputFile, Progress};

/// Both sides get new tensors this often, so that a lucky place in memory counts as noise.
const PAIRS_PER_BUILD: usize = 4;
/// Each time in a pair is the best of up to this many replays, since an interruption only ever adds to one.
const TRIES: usize = 5;
/// A pair that has taken this long gets no more tries.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    heading: Heading<'a>,
    against: String,
    settings: Vec<Change<'a>>,
    comparisons: Vec<Row>,
}

#[derive(Serialize)]
struct Change<'a> {
    key: &'a str,
    current: serde_json::Value,
    against: serde_json::Value,
}

#[derive(Serialize)]
struct Row {
    op: &'static str,
    shape: String,
    dtype: &'static str,
    us: f64,
    against_us: f64,
    ratio: f64,
    noise: f64,
    verdict: &'static str,
    kernels: Vec<&'static str>,
    against_kernels: Vec<&'static str>,
}

struct Side {
    device: Device,
    noise: Noise,
}

/// An error, and the side that had it.
type Failure = (usize, Error);

pub fn run(
    current: &Device,
    path: &Path,
    problems: &[Problem],
    on_cpu: bool,
    file: Option<OutputFile>,
) -> Result<bool> {
    let other = policy::open_with(current.name(), &Overrides::read(path)?)?;
    let side = |device: &Device| Noise::new(device).map(|noise| Side { device: device.clone(), noise });
    let (mut sides, mut progress) = ([side(current)?, side(&other)?], Progress::new());
    let (against, settings) = (path.display().to_string(), changes(current, &other));
    progress.print(kind::marked(current))?;
    for Change { key, current, against: value } in &settings {
        progress.print(format_args!("{key} is {current} now, and {value} under {against}"))?;
    }
    if settings.is_empty() {
        progress.print(format_args!("{against} gives {} the policy that it has now", current.name()))?;
    }
    progress.print(format_args!(
        "{:<32} {:<18} {:>10} {:>10} {:>7} {:>7}  verdict",
        "op", "shape", "now µs", "against µs", "ratio", "noise"
    ))?;

    let (mut rows, mut failed, mut skipped) = (Vec::new(), 0, 0);
    for (done, problem) in problems.iter().enumerate() {
        progress.show(done, problems.len(), &problem.name());
        let result = match compare(&mut sides, problem, on_cpu) {
            Ok(row) => {
                let line = describe(&row);
                rows.push(row);
                line
            }
            Err((side, error)) => {
                let (count, word) =
                    if is_skip(&error) { (&mut skipped, "skipped") } else { (&mut failed, "FAILED") };
                *count += 1;
                format!("{word} under {}: {error}", ["the current policy", &against][side])
            }
        };
        progress.print(format_args!("{:<32} {:<18} {result}", problem.benchmark.op, problem.shape))?;
    }

    let [slower, faster, same] =
        ["slower", "faster", "same"].map(|verdict| rows.iter().filter(|row| row.verdict == verdict).count());
    progress.finish(format_args!(
        "under {against}: {slower} slower, {faster} faster, {same} within the noise, {failed} failed, {skipped} skipped"
    ))?;
    let succeeded = failed == 0 && !rows.is_empty();
    if let Some(file) = file {
        file.write_json(&Report { heading: Heading::of(current), against, settings, comparisons: rows })?;
    }
    Ok(succeeded)
}

fn changes<'a>(current: &'a Device, other: &Device) -> Vec<Change<'a>> {
    let pairs = current.target().policy().settings().iter().zip(other.target().policy().settings());
    let changed = pairs.filter(|(ours, theirs)| ours.value() != theirs.value());
    let json = crate::policy::json;
    changed
        .map(|(ours, theirs)| Change {
            key: ours.key(),
            current: json(ours.value()),
            against: json(theirs.value()),
        })
        .collect()
}

/// Alternates from build to build, so that neither side always goes first.
fn order(build: usize) -> [usize; 2] {
    [build % 2, 1 - build % 2]
}

fn compare(sides: &mut [Side; 2], problem: &Problem, on_cpu: bool) -> Result<Row, Failure> {
    let Problem { benchmark, shape, dims, .. } = problem;
    let dtype = benchmark.dtype(on_cpu);
    let (mut pairs, mut kernels) = ([[0.0; 2]; PAIRS], [Vec::new(), Vec::new()]);
    for (build, pairs) in pairs.chunks_mut(PAIRS_PER_BUILD).enumerate() {
        let mut prepare = |side: usize| {
            let Side { device, noise } = &mut sides[side];
            Prepared::new(device, noise, benchmark.build, dtype, dims, 2).map_err(|error| (side, error))
        };
        let [first, second] = order(build);
        let mut prepared = [prepare(first)?, prepare(second)?];
        prepared.swap(0, first);
        prepared[first].settle_clock(on_cpu).map_err(|error| (first, error))?;
        // Only a warm-up: it touches every page.
        time_pair(&mut prepared, build, 1)?;
        for pair in pairs {
            *pair = time_pair(&mut prepared, build, TRIES)?;
        }
        for (side, Side { device, .. }) in sides.iter().enumerate() {
            device.synchronize().map_err(|error| (side, error))?;
        }
        kernels = prepared.map(|prepared| prepared.kernels);
    }
    let (difference, [kernels, against_kernels]) = (Difference::of(&pairs), kernels);
    Ok(Row {
        op: benchmark.op,
        shape: shape.clone(),
        dtype: dtype.name(),
        us: rounded(difference.times[0]),
        against_us: rounded(difference.times[1]),
        ratio: rounded(difference.ratio),
        noise: rounded(difference.noise),
        verdict: match difference.verdict() {
            Verdict::Same => "same",
            Verdict::Slower => "slower",
            Verdict::Faster => "faster",
        },
        kernels,
        against_kernels,
    })
}

/// Microseconds for one call on each side.
fn time_pair(prepared: &mut [Prepared; 2], build: usize, tries: usize) -> Result<[f64; 2], Failure> {
    let (start, mut best) = (Instant::now(), [f64::INFINITY; 2]);
    for _ in 0..tries {
        // Strictly in turn, so that each side always follows the other, and finds the same state of the caches.
        for side in order(build) {
            let time = prepared[side].replay(1).map_err(|error| (side, error))?;
            best[side] = best[side].min(prepared[side].us_per_call(time));
        }
        if start.elapsed() > PATIENCE {
            break;
        }
    }
    Ok(best)
}

fn describe(row: &Row) -> String {
    let Row { us, against_us, ratio, noise, verdict, kernels, against_kernels, .. } = row;
    let mut verdict = if *verdict == "same" { (*verdict).into() } else { verdict.to_uppercase() };
    if kernels != against_kernels {
        verdict += &format!(", with {} for {}", against_kernels.join(" + "), kernels.join(" + "));
    }
    format!("{us:>10.2} {against_us:>10.2} {ratio:>6.2}x {noise:>6.2}x  {verdict}")
}
