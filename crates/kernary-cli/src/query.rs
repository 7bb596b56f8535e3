//! `kernary query`.

use anyhow::Result;
use kernary::{Grade, ops};
use kernary_core::notation;
use serde::Serialize;

use crate::ops::Refusal;
use crate::output::{JSON_VERSION, print, print_json};
use crate::subject::ListingArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    listing: ListingArgs,
    /// An op and its arguments, such as `rms_norm 'x=bf16[8192,4096]' eps=1e-5`; required outputs may be left out
    #[arg(required = true)]
    call: Vec<String>,
}

#[derive(Serialize)]
struct Answer<'a> {
    version: u32,
    target: &'a str,
    kernel: Option<&'static str>,
    grade: Option<&'static str>,
    advice: &'a [String],
    estimate_us: Option<f64>,
    evidence: &'static str,
    steps: &'a [&'static str],
    accepted: &'a [&'static str],
    refusals: Vec<Refusal<'a>>,
}

/// Whether some kernel accepts the call.
pub fn run(args: &Args) -> Result<bool> {
    args.listing.run(|target, _, json| {
        let support = target.query(notation::parse(&args.call.join(" "), ops::ALL, target)?)?;
        if json {
            print_json(&Answer {
                version: JSON_VERSION,
                target: target.name(),
                kernel: support.kernel(),
                grade: support.grade().map(Grade::name),
                advice: support.advice(),
                estimate_us: support.estimate().map(|time| time.as_secs_f64() * 1e6),
                evidence: support.evidence().name(),
                steps: support.steps(),
                accepted: support.accepted(),
                refusals: support.refusals().iter().map(Refusal::from).collect(),
            })?;
        } else {
            print(format_args!("{support:#}"))?;
        }
        Ok(support.kernel().is_some())
    })
}
