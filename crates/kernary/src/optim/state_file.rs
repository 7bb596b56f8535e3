//! An optimizer's tensors and settings as a safetensors file. The format is described in docs/formats.md.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use safetensors::tensor::Metadata;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::tensor_file::{self, MAX_HEADER_BYTES, read_header, swap_if_big_endian, tensor_dtype};
use crate::{DType, Error, Layout, Result};

const VERSION: u64 = 2;

/// Replaces the file at `path`, or leaves it as it was. `data` gives the [bytes](tensor_file::bytes_of) of one tensor
/// at a time.
pub(super) fn save(
    path: &Path,
    format: &str,
    settings: &impl Serialize,
    tensors: &[(String, Layout)],
    data: &mut dyn Iterator<Item = Result<Vec<u8>>>,
) -> Result<()> {
    let settings = serde_json::to_string(settings)
        .map_err(|error| Error::file(path, format_args!("cannot be written: {error}")))?;
    let notes = [("format", format.into()), ("version", VERSION.to_string()), ("settings", settings)];
    tensor_file::write(path, notes.map(|(key, value)| (key.into(), value)).into(), tensors, data)
}

/// A file whose header has been read and found sound.
pub(super) struct StateFile<'p> {
    path: &'p Path,
    /// At the start of the data.
    file: File,
    metadata: Metadata,
    pub version: u64,
}

impl<'p> StateFile<'p> {
    pub fn open(path: &'p Path, format: &str) -> Result<Self> {
        let (file, metadata) =
            read_header(path, MAX_HEADER_BYTES).map_err(|error| Error::file(path, error))?;
        let this = Self { path, file, metadata, version: 0 };
        if this.note("format") != Some(format) {
            let found = this.note("format").map_or("missing".into(), |found| format!("{found:?}"));
            return Err(this.error(format_args!(
                "is not this optimizer's state: its `format` is {found}, but must be {format:?}"
            )));
        }
        match this.note("version").and_then(|version| version.parse::<u64>().ok()) {
            Some(version @ 1..=VERSION) => Ok(Self { version, ..this }),
            Some(newer) if newer > VERSION => Err(this.error(format_args!(
                "has format version {newer}, but this kernary reads up to {VERSION}; upgrade kernary"
            ))),
            _ => Err(this.error("is damaged: it has no valid `version`")),
        }
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::file(self.path, message)
    }

    fn note(&self, key: &str) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        let json = self.note("settings").ok_or_else(|| self.error("is damaged: it has no `settings`"))?;
        serde_json::from_str(json).map_err(|error| self.error(format_args!("has bad `settings`: {error}")))
    }

    /// One run of the elements of each of `tensors`, which must be exactly those of the file.
    pub fn read(
        self,
        tensors: &[(String, Layout)],
        runs: impl Iterator<Item = Range<usize>>,
    ) -> Result<Vec<Vec<u8>>> {
        let starts = tensors.iter().map(|(name, layout)| self.start(name, *layout));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        let known: HashSet<_> = tensors.iter().map(|(name, _)| name).collect();
        if let Some(extra) = self.metadata.offset_keys().iter().find(|name| !known.contains(name)) {
            return Err(self.error(format_args!("holds `{extra}`, which this optimizer has no use for")));
        }

        let mut file = &self.file;
        let data_start = file.stream_position().map_err(|error| self.error(error))?;
        let mut data = Vec::new();
        for (((name, layout), start), run) in tensors.iter().zip(starts).zip(runs) {
            let (dtype, len) = (layout.dtype(), run.len() * layout.dtype().size());
            let mut bytes =
                bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory("the host", len))?;
            (file.seek(SeekFrom::Start(data_start + (start + run.start * dtype.size()) as u64)))
                .and_then(|_| file.read_exact(&mut bytes))
                .map_err(|error| self.error(error))?;
            if dtype == DType::I64 {
                self.check_counts(name, &bytes)?;
            }
            swap_if_big_endian(&mut bytes, dtype);
            data.push(bytes);
        }
        Ok(data)
    }

    /// The integers of a state are step counts. The next step after a negative or full one would be NaN.
    fn check_counts(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut counts = bytes.chunks_exact(8).map(|count| i64::from_le(bytemuck::pod_read_unaligned(count)));
        counts.find(|count| !(0..i64::MAX).contains(count)).map_or(Ok(()), |count| {
            Err(self.error(format_args!(
                "is damaged: `{name}` is {count}, but must be from 0 to {}",
                i64::MAX - 1
            )))
        })
    }

    /// Where the tensor starts in the data, if it has this layout.
    fn start(&self, name: &str, needed: Layout) -> Result<usize> {
        let found = match self.metadata.info(name) {
            Some(info)
                if tensor_dtype(info.dtype) == Some(needed.dtype()) && info.shape == needed.shape() =>
            {
                return Ok(info.data_offsets.0);
            }
            Some(info) => format!("{}{:?}", info.dtype.to_string().to_lowercase(), info.shape),
            None => "missing".into(),
        };
        Err(self.error(format_args!("`{name}` is {found}, but this optimizer needs {needed}")))
    }
}
