//! The train example's loss curve on a device, against the CPU's.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::subject::Subject;

/// Emulated devices are slow, so the run is short, and so is the text, all of which each point of the curve reads.
const STEPS: &str = "6";
const TEXT: &str = "A kernel reads each row once, keeps it in registers, and writes it back normalized. \
                    The same call gives the same bits on every run.";
/// In bits per byte. The loss is printed to 0.001.
const TOLERANCE: f64 = 0.01;

/// A step or an FP6 format, with the training loss and the held-out one.
type Curve = Vec<(String, [f64; 2])>;

pub struct Training {
    example: PathBuf,
    on_cpu: Option<Curve>,
}

impl Training {
    pub fn new(example: PathBuf) -> Self {
        Self { example, on_cpu: None }
    }

    pub fn check(&mut self, subject: &Subject) -> Result<()> {
        self.check_command(&mut subject.command(&self.example, &[]))
    }

    /// `example` starts a build of the example, and takes more of its arguments.
    pub fn check_command(&mut self, example: &mut Command) -> Result<()> {
        let expected = match &mut self.on_cpu {
            Some(curve) => curve,
            none => none.insert(curve(&mut Subject::new("cpu").command(&self.example, &[]))?),
        };
        compare(&curve(example)?, expected)
    }
}

fn curve(example: &mut Command) -> Result<Curve> {
    let text = tempfile::NamedTempFile::new()?;
    fs::write(&text, TEXT)?;
    let output = example.args(["--steps", STEPS]).arg(text.path()).read()?;
    print!("{output}");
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
