//! Putting a dispatch's shader together. No text of the user's enters it.

mod declarations;
mod tensors;
mod unroll;

use kernary_core::{DType, Error, Result};
use wgpu::naga::{self, valid};

use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;

#[derive(Clone, Copy)]
pub(crate) struct File {
    pub name: &'static str,
    pub text: &'static str,
}

/// Embeds a file of `kernels/wgsl`.
macro_rules! wgsl {
    ($name:literal) => {
        $crate::shader::File {
            name: concat!($name, ".wgsl"),
            text: include_str!(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/",
                env!("KERNELS"),
                "/",
                $name,
                ".wgsl"
            )),
        }
    };
}
pub(crate) use wgsl;

/// The files that convert `dtype`.
pub(crate) fn format_files(dtype: DType, capabilities: &Capabilities) -> Vec<File> {
    let unpack_f16 = if capabilities.f16 { wgsl!("format/f16_native") } else { wgsl!("format/f16_bits") };
    match dtype {
        DType::F16 => vec![wgsl!("format/shorten"), wgsl!("format/f16"), unpack_f16],
        DType::Bf16 => vec![wgsl!("format/bf16")],
        _ => vec![wgsl!("format/f32")],
    }
}

pub(crate) fn source(dispatch: &Dispatch, capabilities: &Capabilities) -> String {
    let mut files = vec![wgsl!("prelude"), wgsl!("tensor/quad_types")];
    for tensor in &dispatch.tensors {
        files.extend(format_files(tensor.matrix.map_or(DType::F32, |matrix| matrix.dtype), capabilities));
    }
    files.extend(match (dispatch.team, capabilities.subgroups) {
        (None, _) => &[wgsl!("main")][..],
        (Some(_), true) => &[wgsl!("team/team"), wgsl!("team/memory"), wgsl!("team/subgroups")],
        (Some(_), false) => {
            &[wgsl!("team/team"), wgsl!("team/memory"), wgsl!("team/no_subgroups"), wgsl!("main")]
        }
    });
    files.extend(dispatch.may_fault.then_some(wgsl!("fault")));
    files.extend(&dispatch.files);

    let mut text = declarations::of(dispatch, capabilities) + &tensors::accessors(dispatch, capabilities);
    for (index, file) in files.iter().enumerate() {
        if files[..index].iter().all(|earlier| earlier.name != file.name) {
            text += file.text;
        }
    }
    unroll::expand(&text, &dispatch.numbers)
}

/// What wgpu does to a shader before the driver sees it.
pub(crate) fn validate(
    name: &str,
    source: &str,
    capabilities: &Capabilities,
) -> Result<(naga::Module, valid::ModuleInfo)> {
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|error| Error::compile(name, error.emit_to_string(source)))?;
    let mut offered = valid::Capabilities::empty();
    offered.set(valid::Capabilities::SUBGROUP, capabilities.subgroups);
    let info = valid::Validator::new(valid::ValidationFlags::all(), offered)
        .validate(&module)
        .map_err(|error| Error::compile(name, error.emit_to_string(source)))?;
    Ok((module, info))
}
