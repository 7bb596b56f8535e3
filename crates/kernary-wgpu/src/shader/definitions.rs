//! What the host defines in a shader. A constant or tensor is there only if a file's header asks for it.

use kernary_core::FaultKind;

use super::records::{self, Record};
use super::{Code, File, accessors, asks_for, emit};
use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::params;

const FAULT_KINDS: [(&str, FaultKind); 6] = [
    ("BAD_LABEL", FaultKind::Label),
    ("NON_FINITE_WEIGHT", FaultKind::NonFiniteWeight),
    ("BAD_SCALE", FaultKind::Scale),
    ("BAD_CODE", FaultKind::Code),
    ("TOO_MANY_KEPT", FaultKind::KeptRows),
    ("BAD_BLOCK_SCALE", FaultKind::BlockScale),
];

pub(super) fn of(dispatch: &Dispatch, capabilities: &Capabilities, files: &[&File]) -> String {
    let mut code = Code::default();
    for (name, value) in constants(dispatch, capabilities).filter(|(name, _)| asks_for(files, name)) {
        emit!(code, "const {name} = {value};");
    }
    code.line(records::Tensor::declaration());
    if !dispatch.segments.is_empty() {
        code.line(records::Segment::declaration());
    }
    params::declare(dispatch, &mut code);
    bind_params(&mut code, "Params", capabilities);

    let is_wanted = |name: &str| dispatch.generated.is_some() || asks_for(files, name);
    let mut next_binding = 0;
    for (tensor, binding) in dispatch.tensors.iter().zip(dispatch.bindings(capabilities)) {
        if is_wanted(&tensor.name) {
            accessors::define(&mut code, dispatch, tensor, binding, next_binding);
        }
        next_binding += binding.count();
    }
    if asks_for(files, "fault") {
        code.line(records::Fault::declaration());
        emit!(code, "@group(0) @binding({next_binding}) var<storage, read_write> fault: Fault;");
    }

    if asks_for(files, "view_tensors") {
        code.open("fn view_tensors()");
        for name in dispatch.tensors.iter().map(|tensor| &tensor.name).filter(|name| is_wanted(name)) {
            emit!(code, "{name} = p.{name};");
        }
        code.close();
    }
    if asks_for(files, "view_segment") {
        code.open("fn view_segment(segment: Segment)");
        for (list, (tensor, _)) in dispatch.listed().enumerate().filter(|(_, it)| is_wanted(&it.0.name)) {
            let starts = if list < 4 { "starts" } else { "more_starts" };
            emit!(code, "{} = Tensor(segment.{starts}[{}], 0u, 1u, segment.len);", tensor.name, list % 4);
        }
        code.close();
    }
    code.text
}

pub(super) fn bind_params(code: &mut Code, record: &str, capabilities: &Capabilities) {
    let space = if capabilities.params_in_storage { "storage, read" } else { "uniform" };
    emit!(code, "@group(1) @binding(0) var<{space}> p: {record};");
}

fn constants(
    dispatch: &Dispatch,
    capabilities: &Capabilities,
) -> impl Iterator<Item = (&'static str, String)> {
    let mut numbers = vec![("THREADS", dispatch.threads)];
    numbers.extend(dispatch.team.map(|team| ("TEAM", team)));
    numbers.extend(FAULT_KINDS.map(|(name, kind)| (name, kind as usize)));
    numbers.extend(&dispatch.numbers);
    let mut flags = vec![
        ("ALIGNED", dispatch.is_aligned()),
        ("PAIRED", dispatch.is_paired()),
        ("FULL", dispatch.is_full()),
        ("FENCES", capabilities.fences),
        ("WIDENS_F16_EXACTLY", capabilities.f16),
    ];
    flags.extend(&dispatch.flags);
    let numbers = numbers.into_iter().map(|(name, value)| (name, format!("{value}u")));
    numbers.chain(flags.into_iter().map(|(name, value)| (name, value.to_string())))
}
