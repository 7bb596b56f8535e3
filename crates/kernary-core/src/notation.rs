//! A call as one line of text, such as `rms_norm x=bf16[8,4096] y=bf16[8,4096]/8192,1@16 eps=1e-5`.
//!
//! After a tensor's shape may come `/` and its strides, `@` and its alignment in bytes, or for FP6 `:packed` or `:mx`.
//! `+` joins the tensors of a list.

use std::fmt::Write;

use crate::backend::{MAX_ALIGNMENT, OpDef, Operand, Problem, Slot, SlotKind, Value};
use crate::ops::Fp6Pack;
use crate::ops::fp6_pack::has_block_scales;
use crate::policy::nearest;
use crate::{Call, DType, Error, Layout, Result, Target};

/// In place of a slot, it names the kernel to use.
const USING: &str = "using";
/// An output with the layout that its op declares, as a required one has unless it is given.
const AUTO: &str = "auto";

pub(crate) fn write(problem: &Problem, values: &[Value]) -> String {
    let mut line = String::from(problem.op().name());
    for (&slot, value) in problem.op().slots().iter().zip(values).filter(|(slot, _)| problem.has(**slot)) {
        let text = match (slot.kind(), value) {
            (_, Value::Scalar(value)) => format!("{value:?}"),
            (SlotKind::Choice(names), _) => names[problem.integer(slot) as usize].into(),
            (SlotKind::Integer(_), _) => problem.integer(slot).to_string(),
            _ => Vec::from_iter(problem.operands(slot).iter().map(write_operand)).join("+"),
        };
        let _ = write!(line, " {}={text}", slot.name());
    }
    line.extend(problem.forced_kernel.iter().map(|kernel| format!(" {USING}={kernel}")));
    line
}

fn write_operand(&Operand { layout, alignment }: &Operand) -> String {
    let joined = |numbers: &[usize]| Vec::from_iter(numbers.iter().map(usize::to_string)).join(",");
    let mut text = format!("{}[{}]", layout.dtype(), joined(layout.shape()));
    if layout.packing().is_none() && Layout::new(layout.dtype(), layout.shape()).ok() != Some(layout) {
        let _ = write!(text, "/{}", joined(layout.strides()));
    }
    if alignment < MAX_ALIGNMENT {
        let _ = write!(text, "@{alignment}");
    }
    if layout.packing().is_some() {
        text += if has_block_scales(layout) { ":mx" } else { ":packed" };
    }
    text
}

/// The call of one of `ops` that `line` describes. `target` gives the layouts of packed tensors.
pub fn parse(line: &str, ops: &[&'static OpDef], target: &Target) -> Result<Call<'static>> {
    let mut words = words(line);
    let name = words.next().unwrap_or_default();
    let Some(&op) = ops.iter().find(|op| op.name() == name) else {
        let hint = nearest(&name, ops.iter().map(|op| op.name()));
        return Err(Error::invalid("query", format!("there is no op named {}{hint}", quoted(&name))));
    };
    let invalid = |message| Error::invalid(op.name(), message);
    let (mut call, mut given, mut derived) = (Call::new(op), Vec::new(), Vec::new());
    for word in words {
        let (name, text) = word.split_once('=').ok_or_else(|| {
            invalid(format!(
                "{} must be a name, `=` and a value with no spaces, as in `x=bf16[8,4096]`",
                quoted(&word)
            ))
        })?;
        if given.iter().any(|earlier| earlier == name) {
            return Err(invalid(format!("`{name}` is given twice")));
        }
        given.push(name.to_owned());
        call = match op.slot(name) {
            Some(slot) if slot.is_written() && text == AUTO => {
                derived.push(slot);
                call
            }
            Some(slot) => set(call, slot, text, target)?,
            None if name == USING => call.using(text),
            None => {
                let hint = nearest(name, op.slots().iter().map(Slot::name));
                return Err(invalid(format!("there is no argument `{name:.64}`{hint}")));
            }
        };
    }
    call.with_outputs(&derived)
}

/// Enough of `text` to find it by.
fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.200}"))
}

/// A shape may be typed with spaces in its brackets.
fn words(line: &str) -> impl Iterator<Item = String> {
    let mut is_in_brackets = false;
    let ends_word = move |c: char| {
        is_in_brackets = c == '[' || is_in_brackets && c != ']';
        c.is_whitespace() && !is_in_brackets
    };
    line.split(ends_word).filter(|word| !word.is_empty()).map(|word| word.replace(char::is_whitespace, ""))
}

fn set(call: Call<'static>, slot: Slot, text: &str, target: &Target) -> Result<Call<'static>> {
    let op = call.problem().op().name();
    let needs = |what: &str| Error::invalid(op, format!("{slot} is {}, but must be {what}", quoted(text)));
    let operand = |text| {
        parse_operand(text, target)
            .ok_or_else(|| needs("a tensor such as bf16[8,4096], f32[8,64]/128,1@16 or e2m3[64,64]:mx"))?
    };
    Ok(match slot.kind() {
        SlotKind::Scalar(..) => call.scalar(slot, text.parse().map_err(|_| needs("a number"))?),
        SlotKind::Integer(_) => call.integer(slot, text.parse().map_err(|_| needs("an integer"))?),
        SlotKind::Choice(_) => call.choice(slot, text),
        SlotKind::Tensor(_) if slot.is_written() => call.output(slot, operand(text)?),
        SlotKind::Tensor(_) => call.input(slot, operand(text)?),
        SlotKind::List(_) => {
            let list = text.split_terminator('+').map(operand).collect::<Result<Vec<_>>>()?;
            if slot.is_written() { call.outputs(slot, list) } else { call.inputs(slot, list) }
        }
    })
}

/// `None` if it is not of the form.
fn parse_operand(text: &str, target: &Target) -> Option<Result<Operand>> {
    fn cut(text: &str, mark: char) -> (&str, Option<&str>) {
        text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
    }
    let numbers = |text: &str| {
        text.split_terminator(',').map(|number| number.parse().ok()).collect::<Option<Vec<usize>>>()
    };
    let (text, packing) = cut(text, ':');
    let (text, alignment) = cut(text, '@');
    let (text, strides) = cut(text, '/');
    let (dtype, shape) = text.strip_suffix(']')?.split_once('[')?;
    let (dtype, shape) = (DType::named(dtype)?, numbers(shape)?);
    let alignment = alignment.map_or(Some(MAX_ALIGNMENT), |text| text.parse().ok())?;
    let dense = Layout::new(dtype, &shape);
    let layout = match (strides, packing) {
        _ if !alignment.is_power_of_two() || alignment < dtype.size() => return None,
        (None, None) => dense,
        (Some(strides), None) => Layout::strided(dtype, &shape, &numbers(strides)?),
        (None, Some("packed")) => dense.and_then(|codes| Fp6Pack::layout(target, codes)),
        (None, Some("mx")) => dense.and_then(|codes| Fp6Pack::block_scaled_layout(target, codes)),
        _ => return None,
    };
    Some(layout.map(|layout| Operand { layout, alignment }))
}
