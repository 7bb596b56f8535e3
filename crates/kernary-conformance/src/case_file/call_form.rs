//! Cases in kernary's own words: one call, by its slots. Every op has this form, and saved failures take it.

use std::sync::Arc;

use kernary_core::backend::{Access, OpDef, Slot};
use kernary_core::{DType, Device, Layout};
use serde_json::{Map, Value, json};

use super::compare::Answer;
use super::fields::{Fields, Options, Step, Stop, extent, failed, unsupported};
use super::storage::Entry;
use crate::array::Array;
use crate::case::{Case, Setting, is_list, is_written, tensor_name};
use crate::ops::OpSuite;
use crate::oracle::Want;
use crate::spec::{Fill, Spec};
use crate::suite::{query, shortage};
use crate::trial::Trial;
use crate::{Outcome, Verdict};

/// The elements of one case that the host holds. The oracle needs some tens of bytes for each.
const MAX_ELEMENTS: usize = 1 << 26;

/// A case of the suite with its data, and the oracle's answers as the recorded ones.
pub(super) fn save(trial: &Trial<'_>, outcome: &Outcome) -> Entry {
    let (case, mut entry, mut tensors) = (trial.args.case, Entry::default(), Map::new());
    for ((slot, index, spec), data) in case.specs().zip(trial.args.data.iter().flatten()) {
        let (name, layout) = (tensor_name(slot, index), spec.layout);
        let mut description = json!({
            "dtype": layout.dtype().name(), "shape": layout.shape(), "strides": layout.strides(),
            "offset": spec.offset, "packed": spec.packed, "repeats": spec.repeats,
        });
        if spec.block_scales.is_some() {
            description["block_scales"] = json!(true);
        }
        tensors.insert(name.clone(), description);
        if !(matches!(spec.fill, Some(Fill::Poison)) && slot.access() == Some(Access::Write)) {
            entry.inputs.insert(name.clone(), data.clone().into());
        }
        let answer = match trial.expected.of(slot, index) {
            Some(Want::Near(values)) => {
                Array::of(data.dtype, &data.shape, values.iter().map(|near| near.value))
            }
            Some(Want::Bits(bits)) => bits.clone(),
            _ => continue,
        };
        entry.outputs.insert(name, answer.into());
    }
    let mut options = json!({
        "op": case.op.name(), "form": "call", "peer": "oracle", "note": outcome.to_string(), "kernel": outcome.kernel,
        "must_run": !case.may_refuse, "fault": trial.expected.faults.first().map(ToString::to_string), "tensors": tensors,
    });
    for (slot, setting) in &case.settings {
        options[slot.name()] = match setting {
            Setting::Scalar(value) if value.is_finite() => json!(value),
            Setting::Scalar(value) => json!(value.to_string()),
            Setting::Integer(value) => json!(value),
            Setting::Choice(name) => json!(name),
        };
    }
    Entry { options: options.to_string(), ..entry }
}

/// Makes every check of the suite. `answers` and `kernel` are set even if one fails.
pub(super) fn replay(
    device: &Device,
    suite: &OpSuite,
    fields: &mut Fields<'_>,
    answers: &mut Vec<Answer>,
    kernel: &mut Option<&'static str>,
) -> Step<()> {
    let (named, fault) = (fields.options.text("kernel")?, fields.options.text("fault")?);
    let must_run = fields.options.flag("must_run")?.unwrap_or(false);
    let case = read_case(suite.op, fields)?;
    let support = query(device.target(), &case)?;
    if case.specs().any(|(.., spec)| spec.repeats > 1) {
        query(device.target(), &blocks_of(&case)?)
            .map_err(|error| failed(format!("`repeats` disagree: {error}")))?;
    }
    // A case from another backend names a kernel that this one lacks.
    let named =
        device.target().kernels().iter().map(|def| def.name()).find(|name| Some(*name) == named.as_deref());
    let refusal = support.refusals().iter().find(|refusal| Some(refusal.kernel()) == named);
    let Some(chosen) = named.or(support.kernel()).filter(|_| refusal.is_none()) else {
        let why = refusal.map_or(support.to_string(), ToString::to_string);
        return Err(if must_run && support.kernel().is_none() { failed(why) } else { unsupported(why) });
    };
    *kernel = Some(chosen);
    shortage(device, &case).map_or(Ok(()), |verdict| Err(Stop(verdict)))?;

    let trial = Trial::new(suite, &case);
    let (verdict, results) = trial.run(device, chosen);
    for mut written in results {
        let (found, want) = (written.blocks.swap_remove(0).1, trial.expected.of(written.slot, written.index));
        // Two right devices can lie at opposite ends of what the oracle allows.
        let slack = |at: usize| match want {
            _ if !trial.expected.specifies(&found, at) => f64::INFINITY,
            Some(Want::NonFinite) => f64::INFINITY,
            Some(Want::Near(values)) if values[at].error.is_finite() => 2.0 * values[at].error,
            _ => 0.0,
        };
        let (slack, dtype) =
            (Some((0..found.len()).map(slack).collect()), case.dtype().unwrap_or(found.dtype));
        answers.push(Answer { slack, ..Answer::new(tensor_name(written.slot, written.index), found, dtype) });
    }
    match fault {
        _ if verdict != Verdict::Passed => Err(Stop(verdict)),
        Some(fault) if trial.expected.faults.iter().all(|raised| raised.to_string() != fault) => {
            Err(failed(format!("the fault \"{fault}\" is recorded, but the data does not raise it")))
        }
        None if !trial.expected.faults.is_empty() => Err(failed(trial.expected.faults[0].to_string())),
        _ => Ok(()),
    }
}

fn read_case(op: &'static OpDef, fields: &mut Fields<'_>) -> Step<Case> {
    let mut described =
        fields.options.take("tensors", "an object", |value| value.as_object().cloned())?.unwrap_or_default();
    let (mut case, mut elements) = (Case::new(op), 0usize);
    for &slot in op.slots() {
        if let Some(setting) = fields.options.setting(slot.name(), slot)? {
            case = case.set(slot, setting);
        }
        let mut specs = Vec::new();
        while slot.access().is_some() && (is_list(slot) || specs.is_empty()) {
            let name = tensor_name(slot, specs.len());
            let Some(spec) = read_spec(slot, &name, described.remove(&name), fields)? else { break };
            let span = spec.layout.span_bytes() / spec.layout.dtype().size() / spec.repeats;
            elements =
                elements.saturating_add(span.max(extent(&spec.block_shape()))).saturating_add(spec.offset);
            specs.push(spec);
        }
        if !specs.is_empty() || (is_list(slot) && slot.is_required()) {
            case = case.list(slot, specs);
        }
    }
    if let Some(name) = described.keys().next() {
        return Err(unsupported(format!("`tensors` describes `{name}`, which is unknown")));
    }
    if elements > MAX_ELEMENTS {
        return Err(failed(format!("its tensors span {elements} elements, but the limit is {MAX_ELEMENTS}")));
    }
    fields.finish().map(|()| case)
}

/// What the description leaves out is taken from the data, or from the recorded output.
fn read_spec(
    slot: Slot,
    name: &str,
    description: Option<Value>,
    fields: &mut Fields<'_>,
) -> Step<Option<Spec>> {
    let data = fields.optional(name)?;
    let recorded = fields.recorded.get(name);
    let model = data.clone().or_else(|| recorded?.to_array());
    let mut description = Options(match description {
        None if data.is_none() && recorded.is_none() => return Ok(None),
        None => Map::new(),
        Some(Value::Object(description)) => description,
        Some(other) => {
            return Err(failed(format!("`{name}` is described as {other}, but that must be an object")));
        }
    });
    let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
    let sizes = |value: &Value| value.as_array()?.iter().map(size).collect::<Option<Vec<_>>>();
    let dtype = description.take("dtype", "a dtype", |value| DType::named(value.as_str()?))?;
    let shape = description.take("shape", "a list of sizes", sizes)?;
    let dtype = dtype.or(model.as_ref().map(|model| model.dtype));
    let shape = shape.or(model.map(|model| model.shape)).or_else(|| Some(recorded?.shape.clone()));
    let (Some(dtype), Some(shape)) = (dtype, shape) else {
        return Err(failed(match recorded {
            Some(recorded) => {
                format!("`{name}` is recorded as {}, so its description needs `dtype`", recorded.dtype)
            }
            None => format!("`{name}` has no data, so its description needs `dtype` and `shape`"),
        }));
    };
    let mut spec = Spec::from(match description.take("strides", "a list of sizes", sizes)? {
        Some(strides) => Layout::strided(dtype, &shape, &strides)?,
        None => Layout::new(dtype, &shape)?,
    });
    spec.offset = description.take("offset", "a size", size)?.unwrap_or(0);
    spec.packed = description.flag("packed")?.unwrap_or(false);
    if description.flag("block_scales")?.unwrap_or(false) {
        if !spec.packed {
            return Err(failed(format!("`{name}` has `block_scales`, so it must be `packed`")));
        }
        spec = spec.packed_with(Fill::Poison);
    }
    spec.repeats =
        description.take("repeats", "above 0", |value| size(value).filter(|&n| n > 0))?.unwrap_or(1);
    description.finish()?;
    let divides = shape.first().is_some_and(|rows| rows.is_multiple_of(spec.repeats));
    let is_plain = spec.layout.is_contiguous() && !spec.layout.is_empty();
    if spec.repeats > 1 && !(divides && is_plain) {
        return Err(failed(format!(
            "`{name}` is {}, but must be {} equal, dense blocks",
            spec.layout, spec.repeats
        )));
    }
    let Some(data) = data else {
        return if is_written(slot) {
            Ok(Some(spec.fill(Fill::Poison)))
        } else {
            Err(failed(format!("input `{name}` is missing")))
        };
    };
    let (stored, shape) = (if DType::FP6.contains(&dtype) { DType::U8 } else { dtype }, spec.block_shape());
    if (data.dtype, &data.shape) != (stored, &shape) {
        let (dtype, found) = (data.dtype, &data.shape);
        return Err(failed(format!(
            "input `{name}` is {dtype}{found:?}, but is described as {stored}{shape:?}"
        )));
    }
    Ok(Some(spec.fill(Fill::Given(Arc::new(data)))))
}

/// The case that the oracle sees: one block of each tiled tensor.
fn blocks_of(case: &Case) -> Step<Case> {
    let mut blocks = case.clone();
    for spec in blocks.tensors.iter_mut().flat_map(|(_, specs)| specs).filter(|spec| spec.repeats > 1) {
        let mut shape = spec.layout.shape().to_vec();
        shape[0] /= std::mem::replace(&mut spec.repeats, 1);
        spec.layout = Layout::new(spec.layout.dtype(), &shape)?;
    }
    Ok(blocks)
}
