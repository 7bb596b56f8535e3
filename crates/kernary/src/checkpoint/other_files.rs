//! The rest of a model's folder. Any of it may be part of the model, as an adapter or a subfolder's projection is, so
//! all is copied that is not known to be spare.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::files::{Files, list, unreadable};
use super::output::{file_name, is_partial};
use crate::Result;

const WEIGHT_EXTENSIONS: &[&str] = &[
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "onnx",
    "onnx_data",
    "gguf",
    "ot",
    "tflite",
];
/// What other formats call the weights that transformers calls `model`.
const MODEL_ALIASES: &[&str] = &["pytorch_model", "tf_model", "flax_model", "rust_model", "consolidated"];
const PRECISIONS: &[&str] = &["fp32", "fp16", "bf16"];

/// Paths within the folder.
#[derive(Default)]
pub(super) struct OtherFiles {
    pub copied: Vec<PathBuf>,
    /// An empty one may count too: sentence-transformers has one for each step without settings.
    pub folders: Vec<PathBuf>,
    pub skipped: Vec<PathBuf>,
}

impl OtherFiles {
    pub fn of(files: &Files, output: &Path) -> Result<Self> {
        let mut others = Self::default();
        if !files.is_folder {
            return Ok(others);
        }
        let config = files.config.as_ref().map(|config| config.path.as_path());
        let rewritten: HashSet<_> = files.paths().chain(config).collect();
        let output = output.canonicalize().ok();
        let resolve = |path: &Path| path.canonicalize().map_err(|error| unreadable(path, error));
        // Each folder comes with the true paths of those that lead to it, since a link may go in a circle.
        let mut pending = vec![(files.path.clone(), vec![resolve(&files.path)?])];
        while let Some((folder, trail)) = pending.pop() {
            for path in list(&folder)?.into_iter().filter(|path| !rewritten.contains(path.as_path())) {
                let name = path.strip_prefix(&files.path).unwrap_or(&path).to_owned();
                let is_hidden = file_name(&path).to_string_lossy().starts_with('.');
                let is_copy = folder == files.path && is_copy_of(&path, files.entry_point());
                if is_hidden || is_copy || is_partial(&path) {
                    others.skipped.push(name);
                    continue;
                }
                let facts = fs::metadata(&path).map_err(|error| unreadable(&path, error))?;
                match facts.is_dir().then(|| resolve(&path)).transpose()? {
                    None if facts.is_file() => others.copied.push(name),
                    Some(real) if output.as_ref() == Some(&real) => {}
                    Some(real) if !trail.iter().any(|visited| visited.starts_with(&real)) => {
                        others.folders.push(name);
                        pending.push((path, [&trail[..], &[real]].concat()));
                    }
                    _ => others.skipped.push(name),
                }
            }
        }
        others.copied.sort();
        others.skipped.sort();
        Ok(others)
    }
}

/// Whether `path` is named as the weights are, in another format, precision or sharding. Such a file would outweigh
/// the FP6 ones, and might be loaded in their place.
fn is_copy_of(path: &Path, entry_point: &Path) -> bool {
    let (Some(stem), Some(own)) = (weights_stem(path), weights_stem(entry_point)) else { return false };
    stem == own || own == "model" && MODEL_ALIASES.contains(&stem)
}

/// `model` for `model.fp16-00001-of-00002.safetensors` and for `model.bin.index.json`.
fn weights_stem(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    let (rest, extension) = name.trim_end_matches(".index.json").rsplit_once('.')?;
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    let unsharded = match rest.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", shard, start] if is_number(count) && is_number(shard) => start,
        _ => rest,
    };
    let stem = unsharded.rsplit_once('.').filter(|(_, variant)| PRECISIONS.contains(variant));
    WEIGHT_EXTENSIONS.contains(&extension).then_some(stem.map_or(unsharded, |(stem, _)| stem))
}
