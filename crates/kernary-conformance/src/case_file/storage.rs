//! Case files on disk: safetensors, with each case's options in the metadata.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};

use kernary_core::{DType, Error, Result};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tempfile::NamedTempFile;

use crate::array::Array;

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 8 << 30;
const DTYPES: [(Dtype, DType); 8] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::F8_E4M3, DType::E4m3),
    (Dtype::F8_E5M2, DType::E5m2),
];

/// A tensor as the file holds it, in a dtype that no op may take.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub(super) type Tensors = BTreeMap<String, Stored>;

/// One case.
#[derive(Clone, Default)]
pub(super) struct Entry {
    /// JSON, not yet parsed: a mistake in it fails this case alone.
    pub(super) options: String,
    pub(super) inputs: Tensors,
    pub(super) outputs: Tensors,
}

impl Stored {
    pub(super) fn to_array(&self) -> Option<Array> {
        let &(_, dtype) = DTYPES.iter().find(|(stored, _)| *stored == self.dtype)?;
        Some(Array { dtype, shape: self.shape.clone(), bytes: self.bytes.clone() })
    }

    /// A recorded answer may also be in f64.
    pub(super) fn values(&self) -> Option<Vec<f64>> {
        if self.dtype == Dtype::F64 {
            return Some(bytemuck::pod_collect_to_vec(&self.bytes));
        }
        self.to_array().as_ref().map(Array::values)
    }
}

/// FP6 codes are stored as bytes.
impl From<Array> for Stored {
    fn from(Array { dtype, shape, bytes }: Array) -> Self {
        let stored = DTYPES.iter().find(|(_, known)| *known == dtype);
        Self { dtype: stored.map_or(Dtype::U8, |(stored, _)| *stored), shape, bytes }
    }
}

impl safetensors::View for &Stored {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

/// The cases, in the order of their names.
pub(super) fn read(path: &Path) -> Result<Vec<(String, Entry)>> {
    let about = std::fs::metadata(path).map_err(|error| Error::file(path, error))?;
    if !about.is_file() {
        return Err(Error::file(path, "is not a regular file"));
    }
    if about.len() > MAX_FILE_BYTES {
        return Err(Error::file(
            path,
            format!("has {} bytes, but the limit is {MAX_FILE_BYTES}", about.len()),
        ));
    }
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    parse(&bytes).map_err(|message| Error::file(path, message))
}

fn parse(bytes: &[u8]) -> Result<Vec<(String, Entry)>, String> {
    let damaged =
        |error: SafeTensorError| format!("is truncated, damaged or not a safetensors file: {error}");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let mut metadata = header.metadata().clone().unwrap_or_default();
    if let Some(version) = metadata.remove("version") {
        match version.trim().parse::<u64>() {
            Ok(1..=VERSION) => {}
            Ok(newer) if newer > VERSION => {
                return Err(format!(
                    "has version {newer}, but this kernary reads up to {VERSION}; update it"
                ));
            }
            _ => return Err(format!("has version {version:?}, but a version is a whole number from 1")),
        }
    }
    // Frameworks add `"format": "pt"` when they save.
    metadata.retain(|name, options| name != "format" || options.trim_start().starts_with('{'));
    if metadata.is_empty() {
        return Err("holds no cases: its metadata must map each case's name to its options".into());
    }
    let mut entries: HashMap<_, _> =
        metadata.into_iter().map(|(name, options)| (name, Entry { options, ..Entry::default() })).collect();
    for (key, view) in SafeTensors::deserialize(bytes).map_err(damaged)?.iter() {
        let parts: Vec<_> = key.rsplitn(3, '/').collect();
        let [name, side @ ("in" | "out"), case] = parts[..] else {
            return Err(format!(
                "has a tensor {key:?}, but each must be named CASE/in/NAME or CASE/out/NAME"
            ));
        };
        let entry = (entries.get_mut(case))
            .ok_or_else(|| format!("has a tensor {key:?}, but no case {case:?} in its metadata"))?;
        let tensors = if side == "in" { &mut entry.inputs } else { &mut entry.outputs };
        let stored = Stored { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
        tensors.insert(name.into(), stored);
    }
    let mut entries: Vec<_> = entries.into_iter().collect();
    // `lamb.2` comes before `lamb.10`.
    entries.sort_by_cached_key(|(name, _)| {
        (name.trim_end_matches(|last: char| last.is_ascii_digit()).to_owned(), name.len(), name.clone())
    });
    Ok(entries)
}

/// A file about to be written. Opening it first tells of a bad path before any work is done.
pub(super) struct Writer {
    path: PathBuf,
    temporary: NamedTempFile,
}

impl Writer {
    pub(super) fn open(path: &Path) -> Result<Self> {
        if std::fs::metadata(path).is_ok_and(|about| !about.is_file()) {
            return Err(Error::file(path, "exists and is not a regular file"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // A temporary file is private to its owner unless it is created like any other.
        let temporary = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path));
        let temporary =
            temporary.map_err(|error| Error::file(path, format!("cannot be created: {error}")))?;
        Ok(Self { path: path.into(), temporary })
    }

    /// Replaces the file in one step.
    pub(super) fn finish(mut self, entries: &[(String, Entry)]) -> Result<()> {
        let mut metadata = HashMap::from([("version".to_owned(), VERSION.to_string())]);
        let mut tensors = Vec::new();
        for (case, entry) in entries {
            metadata.insert(case.clone(), entry.options.clone());
            for (side, stored) in [("in", &entry.inputs), ("out", &entry.outputs)] {
                tensors.extend(stored.iter().map(|(name, tensor)| (format!("{case}/{side}/{name}"), tensor)));
            }
        }
        let bytes =
            safetensors::serialize(tensors, Some(metadata)).map_err(|e| Error::file(&self.path, e))?;
        (self.temporary.write_all(&bytes).and_then(|()| self.temporary.as_file().sync_all()))
            .and_then(|()| self.temporary.persist(&self.path).map(drop).map_err(|failure| failure.error))
            .map_err(|error| Error::file(&self.path, error))
    }
}
