//! The answers recorded from other libraries, replayed on a device.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process::{root, sink};
use crate::program::Program;
use crate::subject::Subject;

const FILE: &str = "tests/data/answers.safetensors";

#[derive(Deserialize)]
struct Report {
    outcomes: Vec<Outcome>,
}

#[derive(Deserialize)]
struct Outcome {
    case: String,
    verdict: String,
}

pub fn check(program: &Program, subject: &Subject) -> Result<()> {
    let (file, folder) = (root().join(FILE), tempfile::tempdir()?);
    let ops = ops_by_case(&fs::read(&file).with_context(|| format!("cannot read {FILE}"))?)?;
    let json = folder.path().join("report.json");
    // The status cannot show a case that was dropped or left unchecked, so the report decides.
    let mut replay = subject.command(&program.0, &["replay"]);
    let status = replay.arg(file).arg("--json").arg(&json).stdout(sink()?).stderr(sink()?).status()?;
    ensure!(matches!(status.code(), Some(0 | 1)) && json.exists(), "the replay broke off with {status}");
    judge(&ops, &serde_json::from_slice::<Report>(&fs::read(json)?)?.outcomes)
}

/// Reads the metadata, so that a case which the replay drops is noticed.
fn ops_by_case(file: &[u8]) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        metadata: BTreeMap<String, String>,
    }
    #[derive(Deserialize)]
    struct Case {
        op: String,
    }
    let header =
        file.split_first_chunk().and_then(|(len, rest)| rest.get(..u64::from_le_bytes(*len) as usize));
    let Header { mut metadata } =
        serde_json::from_slice(header.with_context(|| format!("{FILE} is truncated"))?)?;
    metadata.remove("version");
    metadata.into_iter().map(|(name, case)| Ok((name, serde_json::from_str::<Case>(&case)?.op))).collect()
}

fn judge(ops: &BTreeMap<String, String>, outcomes: &[Outcome]) -> Result<()> {
    for (case, op) in ops {
        let verdicts: Vec<_> = outcomes.iter().filter(|o| o.case == *case).map(|o| &*o.verdict).collect();
        ensure!(
            !verdicts.is_empty() && verdicts.iter().all(|verdict| *verdict == "passed"),
            "case {case} of {op} has the verdicts {verdicts:?}, but must have passed"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_must_pass() {
        let is_accepted = |verdicts: &[&str]| {
            let outcome = |verdict: &&str| Outcome { case: "a".into(), verdict: (*verdict).into() };
            let outcomes: Vec<_> = verdicts.iter().map(outcome).collect();
            judge(&[("a".into(), "rms_norm".into())].into(), &outcomes).is_ok()
        };
        assert!(is_accepted(&["passed"]));
        for verdicts in [&["unsupported"][..], &["failed"], &["unchecked"], &["passed", "failed"], &[]] {
            assert!(!is_accepted(verdicts));
        }
    }
}
