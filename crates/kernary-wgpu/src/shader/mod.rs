//! Linking a dispatch's shader: its files, whole and unchanged, after the definitions that they ask of the host. No
//! text of the user's enters it.

mod accessors;
mod code;
mod definitions;
pub(crate) mod records;
mod unroll;

pub(crate) use accessors::Format;
pub(crate) use code::{Code, emit};
use kernary_core::{Error, Result};
use wgpu::naga::{self, valid};

use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::wgsl;

/// A file of `kernels/wgsl`. `prelude.wgsl` explains the header.
pub(crate) struct File {
    pub name: &'static str,
    pub text: &'static str,
    pub imports: &'static [&'static File],
    /// The names that the host must define for it.
    pub host: &'static [&'static str],
}

impl File {
    /// Appends it to `files` after its imports, unless it is there.
    fn add_to(&'static self, files: &mut Vec<&'static Self>) {
        if files.iter().all(|file| file.name != self.name) {
            self.imports.iter().for_each(|import| import.add_to(files));
            files.push(self);
        }
    }
}

/// Whether one of `files` asks the host for `name`.
pub(crate) fn asks_for(files: &[&File], name: &str) -> bool {
    files.iter().any(|file| file.host.contains(&name))
}

/// `roots` with their imports, and what the accessors of their tensors call.
pub(crate) fn with_imports(dispatch: &Dispatch, roots: &[&'static File]) -> Vec<&'static File> {
    let mut files = Vec::new();
    roots.iter().for_each(|root| root.add_to(&mut files));
    for tensor in &dispatch.tensors {
        if asks_for(&files, &tensor.name) || dispatch.generated.is_some() {
            accessors::imports(tensor).for_each(|import| import.add_to(&mut files));
        }
    }
    files
}

/// All the files of a dispatch.
pub(crate) fn files(dispatch: &Dispatch, capabilities: &Capabilities) -> Vec<&'static File> {
    let entry = match (dispatch.team, capabilities.subgroups) {
        (None, _) => &wgsl::MAIN,
        (Some(_), true) => &wgsl::team::SUBGROUPS,
        (Some(_), false) => &wgsl::team::NO_SUBGROUPS,
    };
    with_imports(dispatch, &[entry, dispatch.kernel])
}

pub(crate) fn is_cooperative(files: &[&File]) -> bool {
    files.iter().any(|file| file.name == wgsl::ops::COOPERATIVE.name)
}

pub(crate) fn link(dispatch: &Dispatch, capabilities: &Capabilities, files: &[&File]) -> String {
    let mut text =
        String::from(if is_cooperative(files) { "enable f16, wgpu_cooperative_matrix;\n" } else { "" });
    text += &definitions::of(dispatch, capabilities, files);
    text.extend(files.iter().map(|file| file.text).chain(dispatch.generated.as_deref()));
    text
}

pub(crate) fn source(dispatch: &Dispatch, capabilities: &Capabilities) -> String {
    link(dispatch, capabilities, &files(dispatch, capabilities))
}

/// The shader of a file that asks only for `p`, which is a `P`.
pub(crate) fn standalone<P: records::Record>(file: &File, capabilities: &Capabilities) -> String {
    let mut code = Code::default();
    code.line(P::declaration());
    definitions::bind_params(&mut code, P::NAME, capabilities);
    code.text + file.text
}

/// The module that wgpu is given.
pub(crate) fn parse(name: &str, source: &str) -> Result<naga::Module> {
    let parsed = naga::front::wgsl::parse_str(source);
    let mut module = parsed.map_err(|error| Error::compile(name, error.emit_to_string(source)))?;
    unroll::short_loops(&mut module);
    Ok(module)
}

/// All that is done to a shader before the driver sees it.
pub(crate) fn validate(
    name: &str,
    source: &str,
    capabilities: &Capabilities,
) -> Result<(naga::Module, valid::ModuleInfo)> {
    let module = parse(name, source)?;
    let mut offered = valid::Capabilities::empty();
    offered.set(valid::Capabilities::SUBGROUP, capabilities.subgroups);
    offered.set(
        valid::Capabilities::COOPERATIVE_MATRIX | valid::Capabilities::SHADER_FLOAT16,
        capabilities.cooperative,
    );
    let info = valid::Validator::new(valid::ValidationFlags::all(), offered)
        .validate(&module)
        .map_err(|error| Error::compile(name, error.emit_to_string(source)))?;
    Ok((module, info))
}
