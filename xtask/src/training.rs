//! The train example's loss curve on a device, against the CPU's.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};

use crate::process::{Artifacts, Run, say};
use crate::subject::Subject;

/// Emulated devices are slow, so the run is short, and so is the text, all of which each point of the curve reads.
const STEPS: &str = "6";
const TEXT: &str = "A kernel reads each row once, keeps it in registers, and writes it back normalized. \
                    The same call gives the same bits on every run.";
/// In bits per byte. The loss is printed to 0.001.
const TOLERANCE: f64 = 0.01;

/// A step or an FP6 format, with the training loss and the held-out one.
type Curve = Vec<(String, [f64; 2])>;

#[derive(Clone)]
pub struct Training {
    example: PathBuf,
    on_cpu: Arc<OnceLock<Curve>>,
}

impl Training {
    /// The example gets a second name, since a build with the feature `mpi` takes the first.
    pub fn new(artifacts: &Artifacts) -> Result<Self> {
        let built = artifacts.program("train")?;
        let example = built.with_file_name(format!("train-without-mpi{EXE_SUFFIX}"));
        // There may be none to remove.
        _ = fs::remove_file(&example);
        fs::hard_link(&built, &example).with_context(|| format!("cannot make {}", example.display()))?;
        Ok(Self { example, on_cpu: Arc::default() })
    }

    pub fn check(&self, subject: &Subject) -> Result<()> {
        self.check_command(&mut subject.command(&self.example, &[]))
    }

    /// `example` starts a build of the example, and takes more of its arguments.
    pub fn check_command(&self, example: &mut Command) -> Result<()> {
        let expected = match self.on_cpu.get() {
            Some(curve) => curve,
            None => {
                let curve = curve(&mut Subject::new("cpu").command(&self.example, &[]))?;
                self.on_cpu.get_or_init(|| curve)
            }
        };
        compare(&curve(example)?, expected)
    }
}

fn curve(example: &mut Command) -> Result<Curve> {
    let text = tempfile::NamedTempFile::new()?;
    fs::write(&text, TEXT)?;
    let output = example.args(["--steps", STEPS, "--batch", "4", "--draw", "1"]).arg(text.path()).read()?;
    say(output.trim_end());
    parse(&output).context("the example printed no table of losses")
}

fn parse(output: &str) -> Option<Curve> {
    let rows = output.lines().skip_while(|line| !line.starts_with("step ")).skip(1);
    let point = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let (label, [training, held_out]) = words.split_last_chunk()?;
        Some((label.join(" "), [training.parse().ok()?, held_out.parse().ok()?]))
    };
    rows.take_while(|line| !line.is_empty())
        .map(point)
        .collect::<Option<Curve>>()
        .filter(|curve| curve.len() > 1)
}

fn compare(found: &Curve, expected: &Curve) -> Result<()> {
    ensure!(found.len() == expected.len(), "the curve has {} points, not {}", found.len(), expected.len());
    for ((label, found), (_, expected)) in found.iter().zip(expected) {
        let is_close =
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= TOLERANCE);
        ensure!(
            is_close,
            "at {label} the losses are {found:?}, not within {TOLERANCE} of the CPU's {expected:?}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_point_must_be_close() {
        let curve = |last| parse(&format!("step  training  held out\n0  8.0  8.1\n{last}\ntrained in 1 s\n"));
        let expected = curve("FP6 e3m2  4.0  4.5\n").unwrap();
        compare(&curve("FP6 e3m2  4.005  4.5\n").unwrap(), &expected).unwrap();
        for last in ["FP6 e3m2  4.0  4.52\n", "FP6 e3m2  NaN  4.5\n", "1  4.0  4.5\n2  4.0  4.5\n"] {
            assert!(compare(&curve(last).unwrap(), &expected).is_err(), "{last}");
        }
        assert!(curve("").is_none());
    }
}
