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
///
/// A case file is a safetensors file whose metadata maps each case's name to a JSON object with `op` and the options.
/// Tensors are named `CASE/in/NAME` and `CASE/out/NAME`. A case is either a layer or a call.
///
/// # Layers
///
/// A layer runs the forward op and, given `dy`, the backward one. A loss always gives its gradients, with a `dy` of 1
/// if there is none. Inputs in brackets are optional, and options have the defaults of `kernary::ops`.
///
/// | `op` | Inputs | Outputs | Options |
/// | --- | --- | --- | --- |
/// | `rms_norm` | x, `[w]`, `[dy]` | y, dx, dw | eps, offset, casting |
/// | `layer_norm` | x, `[w]`, `[b]`, `[dy]` | y, dx, dw, db | eps |
/// | `swiglu` | gate, up, `[dy]` | y, dgate, dup | |
/// | `geglu` | gate, up, `[dy]` | y, dgate, dup | approximate |
/// | `rope` | x, cos, sin, `[dy]` | y, dx | layout: `batch,head,seq,dim` (the default) or `batch,seq,head,dim` |
/// | `cross_entropy` | x, target, `[class_weight]`, `[dy]` | y, dx | reduction, ignore_index, label_smoothing, softcap, logit_scale, lse_square_scale (the z-loss) |
/// | `linear_cross_entropy` | the same, and w, `[b]` | y, dx, dw, db | the same |
/// | `kl_div` | x, target, `[dy]` | y, dx | reduction, log_target |
/// | `jsd` | x, log_target, `[labels]`, `[dy]` | y, dx | beta, ignore_index |
/// | `lamb`, `adamw` | p0, p1, …; g0, g1, … with one row a step, up to 100,000 | p0, p1, … | see below |
/// | `fp6_encode` | x, unscaled | code (U8) | format: `e3m2` or `e2m3` |
///
/// For `rms_norm`, `casting` is `llama` or `gemma`, and an `offset` other than 0 needs `w`.
///
/// The tables of `rope` are Hugging Face's: `[batch or 1, seq, width]` or `[seq, width]`, with each angle in both
/// halves. Lanes from `width` on pass through.
///
/// Both optimizers take `lr`, `betas` (or `b1` and `b2`), `eps`, `weight_decay` and `max_grad_norm` (`null` or 0 for
/// none), and step 16-bit parameters in f32. `adamw` also takes `amsgrad` and `maximize`. For `lamb`, `peer` picks the
/// preset (`deepspeed`, `apex`, `timm` or `optax`), and these change it: `bias_correction`, `eps_inside_sqrt`,
/// `min_coeff`, `max_coeff`, `scale`, `grad_averaging`, `use_nvlamb`, `always_adapt` and `trust_clip`. It is
/// unsupported with `caution`, `amsgrad`, `eps_root` beside `eps`, or weight decay with `decoupled_decay` or with
/// `adam_w_mode` off.
///
/// # Calls
///
/// Every op can also be written as one call with its own argument names, which is what [`save_failures`] writes. The
/// tensors of a list are `grads.0`, `grads.1` and so on. The ops in the table above need `"form": "call"` for this.
///
/// ```text
/// {"op": "gemm", "alpha": 2, "tensors": {"a": {"strides": [1, 8], "offset": 1}}}
/// ```
///
/// | Key | Meaning |
/// | --- | --- |
/// | `tensors` | For any tensor: `dtype`, `shape`, `strides` and `offset` in elements; `packed` for FP6 codes that the device must pack, with `block_scales` if each stored row ends in its block scales; `repeats` if it is that many copies of the stored block. Data is stored dense, and FP6 as U8. An output takes its `dtype` and `shape` from its recorded value, or needs them here; one recorded in f64 needs a `dtype` |
/// | `kernel` | The kernel to run. On a device with none of that name, the best one runs |
/// | `fault` | The message of the fault that the data must raise |
/// | `must_run` | A refusal fails the case, instead of making it unsupported |
///
/// A call gets every check of the conformance suite, the f64 oracle included, so it needs no recorded outputs. Its
/// tensors may span 2²⁶ elements in all, counting one block of a repeated one.
///
/// # Comparing
///
/// An element matches within one unit in its last place plus a share of its row's largest recorded magnitude, or of a
/// sixteenth of the tensor's if that is more. The share is 1e-4 in f32, 2⁻⁸ in f16 and 2⁻⁵ in bf16. For an optimizer it
/// is at least 1e-3, and of the update. Integers and codes match exactly, and a NaN or infinity only itself. A call is
/// also allowed the width of the oracle's tolerance.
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
