//! `kernary ops`.

use anyhow::Result;
use kernary::{Device, Target};
use kernary_conformance::OpSupport;
use serde::Serialize;

use crate::kind;
use crate::output::{JSON_VERSION, print, print_json};

#[derive(Serialize)]
struct Table<'a> {
    version: u32,
    target: &'a str,
    kind: Option<&'static str>,
    evidence: &'static str,
    rows: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    op: &'static str,
    dtype: &'static str,
    kernels: &'a [&'static str],
    cases: usize,
    accepted: usize,
    refusals: Vec<Refusal<'a>>,
}

#[derive(Serialize)]
pub struct Refusal<'a> {
    kernel: &'static str,
    reason: &'a str,
}

impl<'a> From<&'a kernary::Refusal> for Refusal<'a> {
    fn from(refusal: &'a kernary::Refusal) -> Self {
        Self { kernel: refusal.kernel(), reason: refusal.reason() }
    }
}

impl<'a> From<&'a OpSupport> for Row<'a> {
    fn from(support: &'a OpSupport) -> Self {
        let OpSupport { op, dtype, kernels, refusals, cases, accepted, .. } = support;
        let refusals = refusals.iter().map(Refusal::from).collect();
        Self { op, dtype: dtype.name(), kernels, cases: *cases, accepted: *accepted, refusals }
    }
}

pub fn show(target: &Target, device: Option<&Device>, json: bool) -> Result<()> {
    let support = kernary_conformance::support(target)?;
    if json {
        let rows = support.iter().map(Row::from).collect();
        return print_json(&Table {
            version: JSON_VERSION,
            target: target.name(),
            kind: device.map(kind::name),
            evidence: target.evidence().name(),
            rows,
        });
    }
    let width = support.iter().map(|row| row.op.len()).max().unwrap_or(0);
    let (name, mark) = (target.name(), device.map_or("", kind::mark));
    let heading = format!("kernels on {name}{mark}, best first ({})", target.evidence());
    print(format_args!("{:width$}  dtype  {:>9}  {heading}", "op", "cases"))?;
    for OpSupport { op, dtype, kernels, refusals, cases, accepted, .. } in &support {
        let kernels = if kernels.is_empty() { "none".into() } else { kernels.join(", ") };
        print(format_args!("{op:width$}  {dtype:5}  {:>9}  {kernels}", format!("{accepted}/{cases}")))?;
        if accepted < cases {
            refusals.iter().try_for_each(|refusal| print(format_args!("    {refusal}")))?;
        }
    }
    Ok(())
}
