//! Each tensor's bindings and accessors, from the templates of `kernels/wgsl/tensor`.

use kernary_core::DType;

use super::{File, wgsl};
use crate::capabilities::Capabilities;
use crate::dispatch::{Access, Binding, Dispatch, Tensor};

pub(super) fn accessors(dispatch: &Dispatch, capabilities: &Capabilities) -> String {
    let (mut text, mut next_binding) = (String::new(), 0);
    for (tensor, binding) in dispatch.tensors.iter().zip(dispatch.bindings(capabilities)) {
        let dtype = tensor.matrix.map_or(DType::F32, |matrix| matrix.dtype);
        let format = if DType::FLOATS.contains(&dtype) { dtype } else { DType::F32 };
        text += &format!("var<private> {}: Tensor;\n", tensor.name);
        for file in templates(tensor, binding, dtype) {
            text += &(file.text.replace("NAME", tensor.name))
                .replace("FORMAT", format.name())
                .replace("SIZE", &dtype.size().to_string())
                .replace("BINDING", &next_binding.to_string());
            next_binding += usize::from(file.text.contains("@binding"));
        }
    }
    text
}

fn templates(tensor: &Tensor, binding: Binding, dtype: DType) -> Vec<File> {
    let shares_words = dtype.size() < 4 && tensor.matrix.is_some_and(|matrix| matrix.is_written());
    let words = if shares_words { wgsl!("tensor/shared_words") } else { wgsl!("tensor/words") };
    let (quads, gather) = (wgsl!("tensor/quads"), wgsl!("tensor/gather"));
    let mut files = match (tensor.access, binding) {
        (Access::Quads, Binding::None) => vec![wgsl!("tensor/absent_quads")],
        (Access::Quads, Binding::Quads) => vec![quads, wgsl!("tensor/aligned")],
        (Access::Quads, Binding::QuadsAndWords) => vec![quads, words, gather, wgsl!("tensor/mixed")],
        (Access::Quads, Binding::Words) => vec![words, gather, wgsl!("tensor/ragged")],
        (Access::Elements, Binding::None) => vec![wgsl!("tensor/absent_elements")],
        (Access::Elements, _) => vec![words],
    };
    match tensor.access {
        Access::Quads => files.push(wgsl!("tensor/float_quads")),
        Access::Elements => files.extend([wgsl!("tensor/float_elements"), wgsl!("tensor/indices")]),
    }
    files
}
