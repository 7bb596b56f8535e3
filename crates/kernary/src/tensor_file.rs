//! Safetensors files, a tensor at a time. The safetensors crate checks the headers, but wants whole files in memory.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::{DType, Error, Layout, Result, View};

/// The limit of the safetensors crate, which leaves room for 300,000 parameter tensors.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The dtypes that a file holds as they are.
const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::E4m3, Dtype::F8_E4M3),
    (DType::E5m2, Dtype::F8_E5M2),
];

pub(crate) fn file_dtype(dtype: DType) -> io::Result<Dtype> {
    let stored = DTYPES.into_iter().find(|&(ours, _)| ours == dtype).map(|(_, stored)| stored);
    stored.ok_or_else(|| io::Error::other(format!("a safetensors file cannot hold {dtype}")))
}

pub(crate) fn tensor_dtype(dtype: Dtype) -> Option<DType> {
    DTYPES.into_iter().find(|&(_, stored)| stored == dtype).map(|(ours, _)| ours)
}

/// Files are little-endian.
pub(crate) fn swap_if_big_endian(bytes: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
}

pub(crate) fn as_bytes(layout: Layout) -> Result<Layout> {
    Layout::new(DType::U8, &[layout.span_bytes()])
}

/// A tensor as the file holds it. Waits for the device.
pub(crate) fn bytes_of(tensor: View<'_>) -> Result<Vec<u8>> {
    let mut bytes = tensor.device().download(tensor.reinterpret(0, as_bytes(tensor.layout())?)?)?;
    swap_if_big_endian(&mut bytes, tensor.layout().dtype());
    Ok(bytes)
}

/// Replaces the file at `path`, or leaves it as it was. `data` gives the [`bytes_of`] one tensor at a time.
pub(crate) fn write(
    path: &Path,
    notes: HashMap<String, String>,
    tensors: &[(String, Layout)],
    data: &mut dyn Iterator<Item = Result<Vec<u8>>>,
) -> Result<()> {
    let failed = |error: &dyn fmt::Display| Error::file(path, format_args!("cannot be written: {error}"));
    let infos = tensors
        .iter()
        .map(|(name, layout)| Ok((name.clone(), file_dtype(layout.dtype())?, layout.shape().to_vec())));
    let header =
        infos.collect::<io::Result<_>>().and_then(|infos| Header::new(notes, infos, MAX_HEADER_BYTES));
    let header = header.map_err(|error| failed(&error))?.bytes;
    // A rename replaces a link itself, so follow it first.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    if target.exists() && !target.is_file() {
        return Err(failed(&"it is not a regular file"));
    }
    let folder = target.parent().ok_or_else(|| failed(&"it names no file"))?;
    // Made by `File::create_new` for the usual permissions, where a temporary file's would be private.
    let temporary = tempfile::Builder::new().make_in(folder, |path| File::create_new(path));
    let temporary = temporary.map_err(|error| failed(&error))?;

    let mut writer = BufWriter::new(temporary.as_file());
    let mut write = |bytes: &[u8]| writer.write_all(bytes).map_err(|error| failed(&error));
    write(&header)?;
    for bytes in data {
        write(&bytes?)?;
    }
    let file = writer.into_inner().map_err(|error| failed(&error))?;
    file.sync_all().map_err(|error| failed(&error))?;
    temporary.persist(&target).map(drop).map_err(|error| failed(&error.error))
}

/// All that comes before a file's data.
pub(crate) struct Header {
    pub bytes: Vec<u8>,
    /// Where each tensor starts in the file.
    pub starts: HashMap<String, u64>,
}

impl Header {
    /// The data will be in the order of `tensors`, each a name, a type and a shape.
    pub fn new(
        notes: HashMap<String, String>,
        tensors: Vec<(String, Dtype, Vec<usize>)>,
        limit: u64,
    ) -> io::Result<Self> {
        let mut end = 0;
        let infos = tensors.into_iter().map(|(name, dtype, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        });
        let metadata = Metadata::new(Some(notes), infos.collect()).map_err(io::Error::other)?;
        // Going through a `Value` orders the keys, so that equal contents give equal files.
        let mut sorted = serde_json::to_value(&metadata)?;
        sorted.sort_all_objects();
        let mut text = serde_json::to_vec(&sorted)?;
        text.resize(text.len().next_multiple_of(8), b' ');
        if text.len() as u64 > limit {
            return Err(io::Error::other(format!("its header would exceed {limit} bytes")));
        }
        let bytes = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        let start = |info: &TensorInfo| (bytes.len() + info.data_offsets.0) as u64;
        let starts = metadata.tensors().into_iter().map(|(name, info)| (name, start(info))).collect();
        Ok(Self { bytes, starts })
    }
}

/// Reads no more than the header, so that a large file of the wrong kind is refused at once. The file is
/// left at the start of its data.
pub(crate) fn read_header(path: &Path, limit: u64) -> io::Result<(File, Metadata)> {
    let refuse = |message: String| Err(io::Error::other(message));
    let facts = fs::metadata(path)?;
    if !facts.is_file() {
        return refuse("is not a regular file".into());
    }
    let len = facts.len();
    let truncated =
        |needed: u64| refuse(format!("is truncated: it has {len} bytes, but needs {needed} or more"));
    if len < 8 {
        return truncated(8);
    }
    let (mut file, mut prefix) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut prefix)?;
    let header_bytes = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return refuse("is not a safetensors file, but Git LFS's pointer to one; run `git lfs pull`".into());
    }
    if header_bytes > limit {
        return refuse(format!(
            "is not a safetensors file, or its header is over the limit of {limit} bytes"
        ));
    }
    if len < 8 + header_bytes {
        return truncated(8 + header_bytes);
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let checked = serde_json::Deserializer::from_slice(&header).deserialize_map(UniqueNames);
    let metadata: Metadata = match checked.and_then(|()| serde_json::from_slice(&header)) {
        Ok(metadata) => metadata,
        Err(error) => return refuse(format!("is damaged or not a safetensors file: {error}")),
    };
    match (8 + header_bytes).saturating_add(metadata.data_len() as u64) {
        needed if len < needed => truncated(needed),
        needed if len > needed => refuse(format!("is damaged: it has {len} bytes, but should have {needed}")),
        _ => Ok((file, metadata)),
    }
}

/// Refuses a header that repeats a name. The safetensors crate takes the last, and another reader may not.
struct UniqueNames;

impl<'de> Visitor<'de> for UniqueNames {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut names = HashSet::new();
        while let Some((name, IgnoredAny)) = entries.next_entry::<String, _>()? {
            if let Some(name) = names.replace(name) {
                return Err(de::Error::custom(format_args!("the name {name:?} is given twice")));
            }
        }
        Ok(())
    }
}
