//! `kernary test`, `compile` and `replay`: the conformance crate on the command line.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kernary::ops::RmsNorm;
use kernary::{DType, Device, Error, Layout};
use kernary_conformance::{self as conformance, Outcome, Report, Tier, Verdict};
use serde::Serialize;

use crate::output::{JSON_VERSION, OutputFile, Progress, note, print};
use crate::{bundle, kind};

#[derive(clap::Args)]
pub struct TestArgs {
    /// The device to test, such as `cpu` or `cuda:0`
    #[arg(long, value_name = "D")]
    device: String,
    #[command(flatten)]
    cases: Cases,
    /// Write the failing cases to this case file, for `kernary replay`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(clap::Args)]
pub struct CompileArgs {
    /// The architecture to compile for, such as `sm_90` or `gfx942`; `kernary devices` lists them
    #[arg(long, value_name = "T", required = true, value_delimiter = ',')]
    target: Vec<String>,
    #[command(flatten)]
    bundling: Option<bundle::Args>,
    #[command(flatten)]
    cases: Cases,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// A safetensors case file, such as `kernary test --save` writes
    file: PathBuf,
    /// The device to run on, such as `cpu` or `cuda:0`
    #[arg(long, value_name = "D")]
    device: String,
    /// Save this device's results under the same names, even if some case fails or is unsupported
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(clap::Args)]
struct Cases {
    /// Words that must all occur in a case's line, such as `rms_norm bf16`; a failure's line works too
    filter: Vec<String>,
    /// Small cases; those and the sizes at which kernels change variant; or only those past 2³¹ elements
    #[arg(long, default_value_t = Tier::Quick, value_parser = tiers())]
    tier: Tier,
    /// Instead of a tier, so many random cases of each op
    #[arg(long, value_name = "N", conflicts_with = "tier")]
    draws: Option<u32>,
    /// Picks the random cases
    #[arg(long, value_name = "S", default_value_t = 0, requires = "draws", conflicts_with = "tier")]
    seed: u32,
}

impl Cases {
    fn tier(&self) -> Tier {
        self.draws.map_or(self.tier, |draws| Tier::Drawn { seed: self.seed, draws })
    }

    fn filter(&self) -> String {
        self.filter.join(" ")
    }

    fn title(&self) -> String {
        match self.draws {
            _ if self.filter().contains("draw=") => "a draw".into(),
            Some(draws) => format!("draws from seed {} ({draws} of each op)", self.seed),
            None => format!("the {} tier", self.tier),
        }
    }
}

fn tiers() -> impl TypedValueParser<Value = Tier> {
    PossibleValuesParser::new(Tier::ALL.iter().map(|tier| tier.name())).try_map(|name| name.parse::<Tier>())
}

#[derive(clap::Args)]
struct Reporting {
    /// Also write every outcome to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also print the cases that pass
    #[arg(long, short)]
    verbose: bool,
}

type Observer<'a> = &'a mut dyn FnMut(conformance::Progress<'_>);

impl Reporting {
    /// The JSON file, checked against the other files that the command names.
    fn file(&self, others: &[Option<&std::path::Path>]) -> Result<Option<OutputFile>> {
        let Some(path) = &self.json else { return Ok(None) };
        let file = OutputFile::new(path)?;
        others.iter().flatten().try_for_each(|other| file.require_distinct(other))?;
        Ok(Some(file))
    }

    /// Prints the outcomes of `work` as they come, so that a crash or a time limit loses none.
    fn watch(&self, work: impl FnOnce(Observer<'_>) -> kernary::Result<Report>) -> Result<Report> {
        let (mut progress, mut printed) = (Progress::new(), Ok(()));
        let report = work(&mut |step| {
            progress.show(step.done, step.total, step.stage);
            for outcome in step.outcomes {
                // Many draws are meant to be refused.
                let is_usual = outcome.verdict == Verdict::Passed
                    || !outcome.is_failure() && outcome.case.contains(" draw=");
                if printed.is_ok() && (self.verbose || !is_usual) {
                    printed = progress.print(outcome);
                }
            }
        })?;
        printed.map(|()| report)
    }
}

/// An instance of `device` in which no kernel steps aside, so that a test sees each as it is.
pub fn unchecked(device: Device) -> Result<Device> {
    let policy = device.target().policy();
    if !policy.checks_on_first_use(device.target().evidence()) {
        return Ok(device);
    }
    let overrides = kernary::policy::installed()?.clone().set(policy.backend(), "first_use_check", "never");
    Ok(kernary::policy::open_with(device.name(), &overrides)?)
}

pub fn test(args: &TestArgs) -> Result<bool> {
    let save = args.save.as_deref().map(OutputFile::new).transpose()?;
    let save = save.as_ref().map(OutputFile::regular_path).transpose()?;
    let json = args.reporting.file(&[save])?;
    let device = unchecked(kernary::open(&args.device)?)?;
    let (tier, filter) = (args.cases.tier(), args.cases.filter());
    print(format_args!("{} on {}", args.cases.title(), kind::marked(&device)))?;
    let report = args.reporting.watch(|observer| conformance::run(&device, tier, &filter, observer))?;
    let saved = save.map(|path| {
        if report.is_success() {
            note(format_args!("nothing failed, so {} was not written", path.display()));
        } else {
            let count = conformance::save_failures(&report, path)?;
            note(format_args!("saved {count} failing cases to {}", path.display()));
        }
        anyhow::Ok(())
    });
    conclude(&report, device.name(), Some(&device), json)?;
    saved.transpose()?;
    Ok(report.is_success() && report.passed() > 0)
}

pub fn compile(args: &CompileArgs) -> Result<bool> {
    let target = match (&args.bundling, &args.target[..]) {
        (Some(bundling), targets) => return bundle::compile(bundling, targets).map(|()| true),
        (None, [only]) => kernary::target(only)?,
        (None, _) => bail!("--target names several, but must name one unless it is for a bundle"),
    };
    let json = args.reporting.file(&[])?;
    // With no compiler for the target, one clear error instead of one for each case.
    let row = Layout::new(DType::F32, &[1, 8])?;
    if let Err(error @ Error::Unavailable { .. }) = target.compile(RmsNorm::new(row, row)) {
        return Err(error.into());
    }
    let (tier, filter) = (args.cases.tier(), args.cases.filter());
    print(format_args!("compiling {} for {}", args.cases.title(), target.name()))?;
    let report = args.reporting.watch(|observer| conformance::compile(&target, tier, &filter, observer))?;
    conclude(&report, target.name(), None, json)?;
    Ok(report.is_success() && report.passed() > 0)
}

pub fn replay(args: &ReplayArgs) -> Result<bool> {
    let out = args.out.as_deref().map(OutputFile::new).transpose()?;
    out.iter().try_for_each(|out| out.require_distinct(&args.file))?;
    let out = out.as_ref().map(OutputFile::regular_path).transpose()?;
    let json = args.reporting.file(&[out, Some(&args.file)])?;
    let device = unchecked(kernary::open(&args.device)?)?;
    print(format_args!("replaying on {}", kind::marked(&device)))?;
    let report = args.reporting.watch(|observer| conformance::replay(&device, &args.file, out, observer))?;
    conclude(&report, device.name(), Some(&device), json)?;
    Ok(report.is_success() && report.unsupported() == 0)
}

#[derive(Serialize)]
struct Summary<'a> {
    version: u32,
    target: &'a str,
    kind: Option<&'static str>,
    passed: usize,
    failed: usize,
    skipped: usize,
    outcomes: Vec<Line<'a>>,
}

#[derive(Serialize)]
struct Line<'a> {
    case: &'a str,
    kernel: Option<&'static str>,
    verdict: &'static str,
    detail: Option<&'a str>,
}

impl<'a> From<&'a Outcome> for Line<'a> {
    fn from(outcome: &'a Outcome) -> Self {
        let (verdict, detail) = match &outcome.verdict {
            Verdict::Passed => ("passed", None),
            Verdict::Failed(why) => ("failed", Some(&**why)),
            Verdict::Unsupported(why) => ("unsupported", Some(&**why)),
            _ => ("unchecked", None),
        };
        Self { case: &outcome.case, kernel: outcome.kernel, verdict, detail }
    }
}

fn conclude(report: &Report, target: &str, device: Option<&Device>, json: Option<OutputFile>) -> Result<()> {
    let (passed, failed) = (report.passed(), report.failed());
    let skipped = report.outcomes().len() - passed - failed;
    print(format_args!("{passed} passed, {failed} failed, {skipped} skipped"))?;
    let Some(file) = json else { return Ok(()) };
    let outcomes = report.outcomes().iter().map(Line::from).collect();
    let kind = device.map(kind::name);
    file.write_json(&Summary { version: JSON_VERSION, target, kind, passed, failed, skipped, outcomes })
}
