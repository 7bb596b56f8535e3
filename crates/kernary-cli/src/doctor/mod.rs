//! `kernary doctor`: what a card's owner runs, and sends to a bug tracker.

mod privacy;

use std::collections::HashSet;
use std::env::consts::{ARCH, OS};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kernary::backend::DeviceKind;
use kernary::policy::Origin;
use kernary::{Device, Probe, ops};

use self::privacy::Redactor;
use crate::output::{OutputFile, print};
use crate::{bench, devices, kind, suite};

/// Their kernels compile in parallel, and the time is looked at between such groups.
const OPS_AT_ONCE: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// Examine only this device. By default one card of each model and backend is examined, or with none the CPU
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Also write the report to this file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Start no more work after this long
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

/// Printed as it grows, so that a crash in a driver loses none of it.
struct Report {
    text: String,
    redactor: Redactor,
}

impl Report {
    fn line(&mut self, line: &str) -> Result<()> {
        let line = self.redactor.redact(line);
        self.text.extend([&line, "\n"]);
        print(line)
    }

    /// A block of Markdown that keeps its columns. An error in `work` ends only this section, as a failure.
    fn section(&mut self, title: &str, work: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        self.line(&format!("\n## {title}\n\n```text"))?;
        let is_sound =
            work(self).or_else(|error| self.line(&format!("FAILED: {error:#}")).map(|()| false))?;
        self.line("```").map(|()| is_sound)
    }
}

/// Whether nothing failed.
pub fn run(args: &Args, policy: Option<&Path>) -> Result<bool> {
    let (end, file) =
        (Instant::now() + Duration::from_secs(args.seconds.into()), args.out.as_deref().map(OutputFile::new));
    let (file, probes) = (file.transpose()?, kernary::probe());

    let mut report = Report { text: String::new(), redactor: Redactor::new(policy) };
    report.line(&format!("# kernary {} on {ARCH} {OS}", env!("CARGO_PKG_VERSION")))?;
    let mut examined = Vec::new();
    let mut is_sound = report.section("Devices and libraries", |report| {
        report.line(&devices::describe(&probes))?;
        if let Some(name) = &args.device {
            examined.push(kernary::open(name)?);
            return Ok(true);
        }
        examined = worth_examining(&probes);
        ensure!(!examined.is_empty(), "no device opened");
        let is_lost = |probe: &&Probe| probe.has_hardware && !probe.errors.is_empty();
        let lost = Vec::from_iter(probes.iter().filter(is_lost).map(|probe| probe.backend));
        ensure!(lost.is_empty(), "the machine seems to have a card for {lost:?} that did not open");
        Ok(true)
    })?;
    for (index, device) in examined.iter().enumerate() {
        let now = Instant::now();
        let deadline = now + end.saturating_duration_since(now) / (examined.len() - index) as u32;
        is_sound &= report.section(&kind::marked(device), |report| examine(report, device, deadline))?;
    }
    report.line(if is_sound {
        "\nNothing failed."
    } else {
        "\nSomething failed. Please send in this report."
    })?;
    file.map(|file| file.write(report.text.as_bytes())).transpose()?;
    Ok(is_sound)
}

fn worth_examining(probes: &[Probe]) -> Vec<Device> {
    let mut models = HashSet::new();
    let all = probes.iter().flat_map(|probe| probe.devices.iter().map(move |device| (probe.backend, device)));
    let hardware = all.filter(|(_, device)| device.info().kind == DeviceKind::Hardware);
    let distinct =
        hardware.filter(|(backend, device)| models.insert((*backend, device.info().model.clone())));
    let (cpu, cards): (Vec<_>, Vec<_>) =
        distinct.map(|(_, device)| device.clone()).partition(|device| device.name() == "cpu");
    if cards.is_empty() { cpu } else { cards }
}

fn examine(report: &mut Report, device: &Device, deadline: Instant) -> Result<bool> {
    if let Some(handicap) = &device.info().handicap {
        anyhow::bail!("{handicap}");
    }
    report.line(&format!("Kernels for this architecture: {}", device.target().evidence()))?;
    for setting in device.target().policy().settings().iter().filter(|each| *each.origin() != Origin::Default)
    {
        // Unchecked flags may hold any text.
        let is_private = setting.key().starts_with("unsafe_");
        let value = if is_private { "…".into() } else { setting.value().to_string() };
        report.line(&format!("Policy: {} = {value}", setting.key()))?;
    }
    let device = suite::unchecked(device.clone())?;
    let is_right = check(report, &device, deadline)?;
    if device.info().kind == DeviceKind::StandIn {
        return report.line("A stand-in is not timed").map(|()| is_right);
    }
    Ok(bench::survey(&device, deadline, |line| report.line(line))? == 0 && is_right)
}

fn check(report: &mut Report, device: &Device, deadline: Instant) -> Result<bool> {
    let (mut passed, mut failed, mut checked) = (0, 0, 0);
    for ops in ops::ALL.chunks(OPS_AT_ONCE).take_while(|_| Instant::now() < deadline) {
        let found = kernary_conformance::run_sample(device, ops, |_| ())?;
        found.failures().try_for_each(|failure| report.line(&failure.to_string()))?;
        (passed, failed, checked) = (passed + found.passed(), failed + found.failed(), checked + ops.len());
    }
    report.line(&format!(
        "Checked {checked} of {} ops: {passed} cases passed, {failed} failed",
        ops::ALL.len()
    ))?;
    if checked < ops::ALL.len() {
        report.line("Time ran out. Run it again, since what was compiled is kept, or raise --seconds")?;
    }
    Ok(failed == 0)
}
