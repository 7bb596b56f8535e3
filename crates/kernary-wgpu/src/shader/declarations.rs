//! A shader's constants and parameters. `launch` fills the parameters in this order.

use crate::capabilities::Capabilities;
use crate::dispatch::{Dispatch, Param};
use crate::launch::{MAX_LISTS, MAX_SEGMENTS};

pub(super) fn of(dispatch: &Dispatch, capabilities: &Capabilities) -> String {
    let mut text = constants(dispatch, capabilities) + &params(dispatch);
    let views: String =
        dispatch.tensors.iter().map(|tensor| format!("    {0} = p.{0};\n", tensor.name)).collect();
    text += &format!("fn view_tensors() {{\n{views}}}\n");
    if !dispatch.segments.is_empty() {
        text += &segments(dispatch);
    }
    text
}

fn constants(dispatch: &Dispatch, capabilities: &Capabilities) -> String {
    let mut numbers = vec![("THREADS", dispatch.threads)];
    numbers.extend(dispatch.team.map(|team| ("TEAM", team)));
    numbers.extend(dispatch.may_fault.then(|| ("FAULT_BINDING", dispatch.binding_count(capabilities) - 1)));
    let numbers =
        numbers.iter().chain(&dispatch.numbers).map(|(name, value)| format!("const {name} = {value}u;\n"));

    let common = [
        ("ALIGNED", dispatch.is_aligned()),
        ("PAIRED", dispatch.is_paired()),
        ("FENCES", capabilities.fences),
    ];
    let flags =
        common.iter().chain(&dispatch.flags).map(|(name, value)| format!("const {name} = {value};\n"));
    let presence = (dispatch.tensors.iter())
        .map(|tensor| format!("const HAS_{} = {};\n", tensor.name.to_uppercase(), tensor.matrix.is_some()));
    numbers.chain(flags).chain(presence).collect()
}

fn params(dispatch: &Dispatch) -> String {
    let mut fields: Vec<_> =
        dispatch.tensors.iter().map(|tensor| format!("{}: Tensor", tensor.name)).collect();
    fields.extend(["workgroups: u32", "segment_count: u32", "zero: u32"].map(String::from));
    fields.extend(dispatch.params.iter().map(|(name, param)| match param {
        Param::Count(_) => format!("{name}: u32"),
        Param::Wide(_) => format!("{name}: vec2u"),
        Param::Float(_) => format!("{name}: f32"),
        Param::Table(rows) => format!("{name}: array<vec4u, {}>", rows.len()),
    }));
    if !dispatch.segments.is_empty() {
        fields.push(format!("@align(16) segments: array<Segment, {MAX_SEGMENTS}>"));
    }
    structure("Params", fields)
}

fn segments(dispatch: &Dispatch) -> String {
    let head =
        ["first_workgroup", "tensor", "start", "len", "first_chunk"].map(|name| format!("{name}: u32"));
    let starts = (0..MAX_LISTS).map(|list| format!("start{list}: u32"));
    let views: String = (dispatch.listed().enumerate())
        .map(|(list, (tensor, _))| {
            format!("    {} = Tensor(segment.start{list}, 0u, 1u, segment.len);\n", tensor.name)
        })
        .collect();
    structure("Segment", head.into_iter().chain(starts))
        + &format!("fn view_segment(segment: Segment) {{\n{views}}}\n")
}

fn structure(name: &str, fields: impl IntoIterator<Item = String>) -> String {
    format!(
        "struct {name} {{\n{}}}\n",
        fields.into_iter().map(|field| format!("    {field},\n")).collect::<String>()
    )
}
