//! Writing tensors as they are.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use crate::ops::CopyInto;
use crate::{Error, Output, Result, View, tensor_file};

/// Writes named tensors or views to a safetensors file, which is replaced only once the new one is whole.
///
/// ```
/// use kernary::checkpoint::{self, Checkpoint};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("weights.safetensors");
///
/// let dev = kernary::best()?;
/// let weight = dev.upload(&[1.0f32, 2.0], &[1, 2])?;
/// checkpoint::save(&path, [("weight", weight.view()), ("transposed", weight.transpose(0, 1)?)])?;
/// assert_eq!(Checkpoint::open(&path)?.tensor(&dev, "transposed")?.to_string(), "[[1],\n [2]]");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<View<'a>>)>,
) -> Result<()> {
    let mut tensors: Vec<(String, View<'_>)> =
        tensors.into_iter().map(|(name, it)| (name.into(), it.into())).collect();
    let mut names = HashSet::from(["__metadata__"]);
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(Error::invalid(
            "save",
            format!("the name {name:?} is taken, but each tensor needs its own"),
        ));
    }
    // So that every tensor is aligned in the file.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.layout().dtype().size()));
    let mut data = tensors.iter().map(|&(_, tensor)| match tensor.layout().is_contiguous() {
        true => tensor_file::bytes_of(tensor),
        false => tensor
            .device()
            .eval(CopyInto::new(tensor, Output::NEW))
            .and_then(|[dense]| tensor_file::bytes_of(dense.view())),
    });
    let layouts = Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.clone(), tensor.layout())));
    tensor_file::write(path.as_ref(), HashMap::new(), &layouts, &mut data)
}
