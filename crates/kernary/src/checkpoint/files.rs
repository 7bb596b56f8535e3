//! The safetensors files of a checkpoint, before any scheme gives their tensors a meaning.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use safetensors::tensor::TensorInfo;
use serde_json::Value;

use super::MAX_JSON_BYTES;
use super::json::{JsonFile, shown};
use crate::tensor_file::read_header;
use crate::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MAX_NAME_BYTES: usize = 1024;

/// One safetensors file. It is opened for each read, since a model may have more than a process may hold open.
#[derive(Debug)]
pub(super) struct Shard {
    pub path: PathBuf,
    pub notes: BTreeMap<String, String>,
    data_start: u64,
    stamp: (u64, Option<SystemTime>),
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|facts| (facts.len(), facts.modified().ok()))
}

#[derive(Debug)]
pub(super) struct Stored {
    pub shard: usize,
    pub info: TensorInfo,
}

impl Stored {
    pub fn bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }
}

impl Display for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.info.dtype, self.info.shape)
    }
}

/// A file, or a folder's files, whose headers have been read and agree with each other.
#[derive(Debug)]
pub(super) struct Files {
    pub path: PathBuf,
    pub is_folder: bool,
    pub config: Option<JsonFile>,
    pub index: Option<JsonFile>,
    pub shards: Vec<Shard>,
    pub tensors: BTreeMap<String, Stored>,
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        let facts = fs::metadata(path).map_err(|error| unreadable(path, error))?;
        let (path, is_folder) = (path.to_owned(), facts.is_dir());
        let (shards, tensors) = Default::default();
        let mut files = Self { path: path.clone(), is_folder, config: None, index: None, shards, tensors };
        if !is_folder {
            if path.extension().is_some_and(|extension| extension == "json") {
                return Err(Error::file(path, "is not a safetensors file; name the model's folder"));
            }
            files.add_shard(path)?;
            return Ok(files);
        }
        // A link that leads nowhere is an error, and not an absent file.
        if path.join(CONFIG).symlink_metadata().is_ok() {
            files.config = Some(JsonFile::read(&path.join(CONFIG))?);
        }
        let named =
            files.config.as_ref().and_then(|config| config.fields.get("transformers_weights")?.as_str());
        match entry_point(&path, named)? {
            name if name.ends_with(".json") => files.add_index(JsonFile::read(&path.join(name))?)?,
            name => files.add_shard(path.join(name))?,
        }
        Ok(files)
    }

    fn add_shard(&mut self, path: PathBuf) -> Result<()> {
        let failed = |message: &dyn Display| Error::file(&path, message);
        let (mut file, metadata) = read_header(&path, MAX_JSON_BYTES).map_err(|error| failed(&error))?;
        let tensors: BTreeMap<_, _> = metadata.tensors().into_iter().collect();
        for (name, info) in tensors {
            if name.len() > MAX_NAME_BYTES {
                let found = name.len();
                return Err(failed(&format!(
                    "has a name of {found} bytes, but the limit is {MAX_NAME_BYTES}"
                )));
            }
            if let Some(first) = self.tensors.get(&name) {
                let other = self.shards[first.shard].path.display();
                return Err(failed(&format!("holds `{name}`, which {other} holds too")));
            }
            self.tensors.insert(name, Stored { shard: self.shards.len(), info: info.clone() });
        }
        let data_start = file.stream_position().map_err(|error| failed(&error))?;
        let stamp = stamp(&file).map_err(|error| failed(&error))?;
        let notes = metadata.metadata().clone().into_iter().flatten().collect();
        self.shards.push(Shard { path, notes, data_start, stamp });
        Ok(())
    }

    fn add_index(&mut self, index: JsonFile) -> Result<()> {
        let failed = |message: String| Error::file(&index.path, message);
        let map = index.fields.get("weight_map").and_then(Value::as_object).filter(|map| !map.is_empty());
        let map = map.ok_or_else(|| failed("needs a `weight_map` from each tensor to its file".into()))?;
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for (tensor, value) in map {
            let name = value.as_str().and_then(plain_name).ok_or_else(|| {
                let found = shown(value);
                failed(format!("puts `{tensor}` in {found}, but may name only files in its own folder"))
            })?;
            by_file.entry(name).or_default().push(tensor);
        }
        for (name, listed) in by_file {
            self.add_shard(self.path.join(name))?;
            let is_here = |stored: &Stored| stored.shard + 1 == self.shards.len();
            if let Some(lost) = listed.iter().find(|tensor| !self.tensors.get(**tensor).is_some_and(is_here))
            {
                return Err(failed(format!("puts `{lost}` in {name}, which does not hold it")));
            }
        }
        if let Some((extra, stored)) = self.tensors.iter().find(|(name, _)| !map.contains_key(*name)) {
            let holder = self.shards[stored.shard].path.display();
            return Err(failed(format!("does not list `{extra}`, which {holder} holds")));
        }
        self.index = Some(index);
        Ok(())
    }

    /// Any index, and then the shards.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let index = self.index.as_ref().map(|index| index.path.as_path());
        index.into_iter().chain(self.shards.iter().map(|shard| shard.path.as_path()))
    }

    /// The index or the only shard.
    pub fn entry_point(&self) -> &Path {
        self.index.as_ref().map_or(&self.shards[0].path, |index| &index.path)
    }

    /// An error in the file that holds `stored`.
    pub fn error(&self, stored: &Stored, message: impl Display) -> Error {
        Error::file(&self.shards[stored.shard].path, message)
    }

    pub fn reader(&self, stored: &Stored) -> Result<Take<File>> {
        let shard = &self.shards[stored.shard];
        let open = || {
            let mut file = File::open(&shard.path)?;
            if stamp(&file)? != shard.stamp {
                return Err(io::Error::other("it has changed since it was opened"));
            }
            file.seek(SeekFrom::Start(shard.data_start + stored.info.data_offsets.0 as u64))?;
            Ok(file.take(stored.bytes() as u64))
        };
        open().map_err(|error| unreadable(&shard.path, error))
    }

    pub fn read(&self, stored: &Stored) -> Result<Vec<u8>> {
        let mut bytes = zeroed(stored.bytes())?;
        let read = self.reader(stored)?.read_exact(&mut bytes);
        read.map(|()| bytes).map_err(|error| unreadable(&self.shards[stored.shard].path, error))
    }
}

pub(super) fn zeroed(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::out_of_memory("the host", bytes))
}

pub(super) fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format_args!("cannot be read: {error}"))
}

/// The paths in `folder`, in order.
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.map_err(|error| unreadable(folder, error))?;
    paths.sort();
    Ok(paths)
}

/// Judged by its spelling alone, on every system alike. The file may be a link to anywhere, as every file of a
/// Hugging Face cache is.
fn plain_name(name: &str) -> Option<&str> {
    let name = name.strip_prefix("./").unwrap_or(name);
    (!matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])).then_some(name)
}

/// The file or index that transformers would take, which the config may have `named`, or else the only one.
fn entry_point(folder: &Path, named: Option<&str>) -> Result<String> {
    let paths = list(folder)?;
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    let names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    if let Some(usual) = named.into_iter().chain([WHOLE, INDEX]).find(|usual| names.contains(usual)) {
        return Ok(usual.into());
    }
    let ending_in = |end| names.iter().copied().filter(|name| name.ends_with(end)).collect::<Vec<_>>();
    let message = match (&ending_in(".safetensors.index.json")[..], &ending_in(".safetensors")[..]) {
        ([], [shard, ..]) if shard.contains("-of-") => format!("has the shard {shard}, but no {INDEX}"),
        ([only], _) | ([], [only]) => return Ok((*only).into()),
        ([], []) => format!("has no {WHOLE} and no {INDEX}; weights in other formats are not read"),
        ([first, second, ..], _) | ([], [first, second, ..]) => {
            format!("has both {first} and {second}, and no {WHOLE} or {INDEX} to say which is the model")
        }
    };
    Err(Error::file(folder, message))
}
