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
        for file in templates(tensor, binding, dtype, dispatch) {
            text += &(file.text.replace("NAME", tensor.name))
                .replace("FORMAT", format.name())
                .replace("SIZE", &dtype.size().to_string())
                .replace("BINDING", &next_binding.to_string());
            next_binding += usize::from(file.text.contains("@binding"));
        }
    }
    text
}

fn templates(tensor: &Tensor, binding: Binding, dtype: DType, dispatch: &Dispatch) -> Vec<File> {
    let shares_words = dtype.size() < 4 && tensor.matrix.is_some_and(|matrix| matrix.is_written());
    let words = if shares_words { wgsl!("tensor/shared_words") } else { wgsl!("tensor/words") };
    if tensor.access == Access::Elements {
        let words = if binding == Binding::None { wgsl!("tensor/absent_elements") } else { words };
        return vec![words, wgsl!("tensor/float_elements"), wgsl!("tensor/indices")];
    }
    let (quads, gather, floats) =
        (wgsl!("tensor/quads"), wgsl!("tensor/gather"), wgsl!("tensor/float_quads"));
    let mut files = match binding {
        Binding::None => vec![wgsl!("tensor/absent_quads")],
        Binding::Quads if dispatch.is_paired() && tensor.short_stripes().is_some() => {
            return vec![wgsl!("tensor/pairs"), floats];
        }
        Binding::Quads => vec![quads, wgsl!("tensor/aligned")],
        Binding::QuadsAndWords => vec![quads, words, gather, wgsl!("tensor/mixed")],
        Binding::Words => vec![words, gather, wgsl!("tensor/ragged")],
    };
    let access = match (tensor.access, binding) {
        (Access::Stripes, Binding::QuadsAndWords) => wgsl!("tensor/mixed_stripes"),
        (Access::Stripes, Binding::Quads) if dispatch.flags.contains(&("FULL", true)) => {
            wgsl!("tensor/full_stripes")
        }
        (Access::Stripes, _) => wgsl!("tensor/stripes"),
        _ => wgsl!("tensor/float_stores"),
    };
    files.extend([floats, access]);
    files
}
