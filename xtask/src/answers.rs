//! The answers recorded from other libraries, replayed on a device.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process::root;
use crate::program::Program;

const FILE: &str = "tests/data/answers.safetensors";
/// Ops that the file has answers for and kernary lacks. Adding one fails the check until it leaves this list.
const ABSENT_OPS: &[&str] = &["adamw", "geglu", "jsd", "kl_div", "linear_cross_entropy", "rope"];

#[derive(Deserialize)]
struct Report {
    outcomes: Vec<Outcome>,
}

#[derive(Deserialize)]
struct Outcome {
    case: String,
    verdict: String,
}

pub fn check(program: &Program, device: &str) -> Result<()> {
    let (file, folder) = (root().join(FILE), tempfile::tempdir()?);
    let ops = ops_by_case(&fs::read(&file).with_context(|| format!("cannot read {FILE}"))?)?;
    let json = folder.path().join("report.json");
    // The status counts excused cases as failures, so the report decides.
    let status =
        program.command().arg("replay").arg(file).args(["--device", device, "--json"]).arg(&json).status()?;
    ensure!(matches!(status.code(), Some(0 | 1)) && json.exists(), "the replay broke off with {status}");
    let excused = judge(&ops, &serde_json::from_slice::<Report>(&fs::read(json)?)?.outcomes)?;
    println!("{excused} of {} cases are excused, since kernary lacks {}", ops.len(), ABSENT_OPS.join(", "));
    Ok(())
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

/// How many cases are excused, if all the others passed.
fn judge(ops: &BTreeMap<String, String>, outcomes: &[Outcome]) -> Result<usize> {
    let is_absent = |op: &str| ABSENT_OPS.contains(&op);
    for (case, op) in ops {
        let verdicts: Vec<_> = outcomes.iter().filter(|o| o.case == *case).map(|o| &*o.verdict).collect();
        let (expected, advice) = if is_absent(op) {
            ("unsupported", " while its op is in xtask's `ABSENT_OPS`")
        } else {
            ("passed", "")
        };
        ensure!(
            !verdicts.is_empty() && verdicts.iter().all(|verdict| *verdict == expected),
            "case {case} of {op} has the verdicts {verdicts:?}, but must be {expected}{advice}"
        );
    }
    Ok(ops.values().filter(|op| is_absent(op)).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_absent_op_may_be_unsupported() {
        let excused = |op: &str, verdicts: &[&str]| {
            let outcome = |verdict: &&str| Outcome { case: "a".into(), verdict: (*verdict).into() };
            judge(&[("a".into(), op.into())].into(), &verdicts.iter().map(outcome).collect::<Vec<_>>()).ok()
        };
        assert_eq!(excused("rms_norm", &["passed"]), Some(0));
        for verdicts in [&["unsupported"][..], &["failed"], &["unchecked"], &["passed", "failed"], &[]] {
            assert_eq!(excused("rms_norm", verdicts), None);
        }
        for op in ABSENT_OPS {
            assert_eq!(excused(op, &["unsupported"]), Some(1));
            assert_eq!(excused(op, &["passed"]), None);
        }
    }
}
