//! Case files: inputs, options and recorded answers that can be replayed on any device.

mod call_form;
mod compare;
mod fields;
mod optimizer_form;
mod peer_form;
mod storage;

use std::collections::HashMap;
use std::path::Path;

use kernary_core::{Device, Error, Result};

use self::compare::Answer;
use self::fields::{Fields, Options, Step, Stop, failed, unsupported};
use self::storage::{Entry, Writer};
use crate::draw::Draw;
use crate::suite::{all_cases, drawn_cases};
use crate::trial::Trial;
use crate::{Outcome, Progress, Report, Verdict, ops};

/// Runs each case of a case file and compares the results with those that it records.
///
/// An error means that a file could not be read or written. A mistake in one case fails that case, and an
/// unknown op, option or input makes it [`Verdict::Unsupported`].
///
/// `out` receives every case with this device's results in place of the recorded ones, whatever its verdict.
pub fn replay(
    device: &Device,
    file: &Path,
    out: Option<&Path>,
    mut progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    let mut entries = storage::read(file)?;
    let is_input =
        |out: &&Path| out.canonicalize().is_ok_and(|out| file.canonicalize().is_ok_and(|file| file == out));
    if let Some(out) = out.filter(is_input) {
        return Err(Error::file(out, "is the file being replayed, but the results need a file of their own"));
    }
    let writer = out.map(Writer::open).transpose()?;
    device.synchronize()?;

    let (mut report, total) = (Report::default(), entries.len());
    for (done, (name, entry)) in (1..).zip(&mut entries) {
        let (mut answers, mut kernel) = (Vec::new(), None);
        let verdict =
            replay_case(device, entry, &mut answers, &mut kernel).unwrap_or_else(|Stop(verdict)| verdict);
        // A case that stopped early may leave a fault, which is not the next one's. Other errors come again.
        let _ = device.synchronize();
        report.outcomes.push(Outcome::new(name, kernel, verdict));
        progress(Progress { stage: "replaying", done, total, outcomes: &report.outcomes[done - 1..] });

        entry.outputs = answers.into_iter().map(|answer| (answer.name, answer.found.into())).collect();
        if let Ok(Options(mut options)) = Options::parse(&entry.options) {
            options.insert("device".into(), device.to_string().into());
            entry.options = serde_json::Value::Object(options).to_string();
        }
    }
    writer.map_or(Ok(()), |writer| writer.finish(&entries))?;
    Ok(report)
}

fn replay_case(
    device: &Device,
    entry: &Entry,
    answers: &mut Vec<Answer>,
    kernel: &mut Option<&'static str>,
) -> Step<Verdict> {
    let mut fields = Fields::new(entry)?;
    let op = fields.options.text("op")?.ok_or_else(|| failed("its metadata has no `op`"))?;
    let suite = ops::ALL.iter().find(|suite| suite.op.name() == op);
    let is_judged = match (fields.options.text("form")?.as_deref(), peer_form::find(&op), suite) {
        (None, Some(form), _) => form(device, &mut fields).map(|found| *answers = found).map(|()| false)?,
        (None | Some("call"), _, Some(suite)) => {
            call_form::replay(device, suite, &mut fields, answers, kernel).map(|()| true)?
        }
        (None | Some("call"), ..) => return Err(unsupported(format!("op {op:?} is unknown"))),
        (Some(form), ..) => return Err(unsupported(format!("form {form:?} is unknown"))),
    };
    let by_name: HashMap<_, _> = answers.iter().map(|answer| (&answer.name, answer)).collect();
    for (name, recorded) in &entry.outputs {
        let answer = by_name.get(name);
        answer
            .ok_or_else(|| failed(format!("`{name}` is recorded, but these inputs give no such output")))?
            .compare(recorded)?;
    }
    Ok(if is_judged || !entry.outputs.is_empty() { Verdict::Passed } else { Verdict::Unchecked })
}

/// Writes the failing cases of a report from [`run`](crate::run) as a case file, and returns their number.
///
/// Each keeps its data, strides, offsets, kernel and expected fault, so [`replay`] fails in the same way.
/// An invalid call has no answer and is left out. If there are none, no file is written.
pub fn save_failures(report: &Report, path: &Path) -> Result<usize> {
    let drawn = report.failures().flat_map(|outcome| {
        let round = Draw::named_in(&outcome.case).into_iter().flat_map(drawn_cases);
        round.filter(|(_, case)| !case.is_invalid && outcome.case.starts_with(case.op.name()))
    });
    let cases: HashMap<_, _> =
        all_cases().into_iter().chain(drawn).map(|(suite, case)| (case.to_string(), (suite, case))).collect();
    let failures = report.failures().filter_map(|outcome| Some((outcome, cases.get(&outcome.case)?)));
    let entries: Vec<_> = (failures.enumerate())
        .map(|(index, (outcome, (suite, case)))| {
            (format!("{}.{index}", case.op.name()), call_form::save(&Trial::new(suite, case), outcome))
        })
        .collect();
    if !entries.is_empty() {
        Writer::open(path)?.finish(&entries)?;
    }
    Ok(entries.len())
}
