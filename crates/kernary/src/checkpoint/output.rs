//! Where a quantized checkpoint goes: nothing is replaced, and nothing appears until all of it is written.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tempfile::{TempDir, TempPath};

use super::files::list;
use crate::{Error, Result};

const PARTIAL: &str = "kernary-partial-";

/// A folder that takes the output as it is written, and is removed if it is dropped before [`Self::publish`].
pub(super) struct Staging {
    folder: TempDir,
    target: PathBuf,
    kind: Target,
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    File,
    NewFolder,
    /// It may be a mount point or the working directory, so it is filled and not replaced.
    EmptyFolder,
}

impl Staging {
    pub fn new(target: &Path, is_folder: bool) -> Result<Self> {
        let refuse = |why: &str| Err(unwritable(target, why));
        // With a trailing slash, a link that leads nowhere would seem absent.
        let trimmed: PathBuf = target.components().collect();
        let kind = match trimmed.symlink_metadata() {
            _ if !is_folder
                && (target.is_dir() || target.to_string_lossy().ends_with(std::path::is_separator)) =>
            {
                return refuse("it is a folder, but the output of one file is one file");
            }
            Ok(_) if target.is_dir() && list(target)?.is_empty() => Target::EmptyFolder,
            Ok(_) => {
                let inside = if target.is_dir() { list(target)? } else { Vec::new() };
                return match &inside[..] {
                    [left] if is_partial(left) => refuse(&format!(
                        "it holds {}, from a run that did not end; remove that",
                        left.display()
                    )),
                    _ => refuse("it exists, and nothing is ever replaced; remove it or give another name"),
                };
            }
            // Inside a model's folder, it would be taken for that model's weights.
            Err(_)
                if is_folder && trimmed.extension().is_some_and(|extension| extension == "safetensors") =>
            {
                return refuse("it is named like a file, but the output of a folder is a folder");
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unwritable(target, error)),
            Err(_) if is_folder => Target::NewFolder,
            Err(_) => Target::File,
        };
        let parent = match trimmed.parent() {
            _ if kind == Target::EmptyFolder => target,
            Some(parent) if parent != Path::new("") => parent,
            Some(_) => Path::new("."),
            None => return refuse("it names no file"),
        };
        if !parent.is_dir() {
            return refuse(&format!("there is no folder {}", parent.display()));
        }
        let folder = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(parent);
        Ok(Self { folder: folder.map_err(|error| unwritable(target, error))?, target: trimmed, kind })
    }

    pub fn error(&self, cause: impl Display) -> Error {
        unwritable(&self.target, cause)
    }

    pub fn create(&self, name: &Path) -> Result<File> {
        let path = self.folder.path().join(name);
        let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
        made.map_err(|error| self.error(format_args!("{}: {error}", name.display())))
    }

    pub fn create_folder(&self, name: &Path) -> Result<()> {
        let made = fs::create_dir_all(self.folder.path().join(name));
        made.map_err(|error| self.error(format_args!("{}: {error}", name.display())))
    }

    pub fn write(&self, name: &Path, mut contents: impl Read) -> Result<()> {
        let mut file = self.create(name)?;
        let written = io::copy(&mut contents, &mut file).and_then(|_| file.sync_all());
        written.map_err(|error| self.error(format_args!("{}: {error}", name.display())))
    }

    /// `entry_point` is the file without which the rest is no checkpoint.
    pub fn publish(mut self, entry_point: &Path) -> Result<()> {
        let (staged, last) = (self.folder.path(), self.folder.path().join(entry_point));
        let move_file =
            |to: &Path| TempPath::try_from_path(&last)?.persist_noclobber(to).map_err(io::Error::from);
        let published = match self.kind {
            Target::File => move_file(&self.target),
            // This fails if anything but an empty folder has appeared there.
            Target::NewFolder => fs::rename(staged, &self.target),
            Target::EmptyFolder if list(&self.target)?.len() > 1 => {
                Err(io::ErrorKind::DirectoryNotEmpty.into())
            }
            Target::EmptyFolder => (list(staged)?.iter().filter(|path| **path != last))
                .try_for_each(|path| fs::rename(path, self.target.join(file_name(path))))
                .and_then(|()| move_file(&self.target.join(entry_point))),
        };
        self.folder.disable_cleanup(published.is_ok() && self.kind == Target::NewFolder);
        published.map_err(|error| self.error(error))
    }
}

pub(super) fn is_partial(path: &Path) -> bool {
    file_name(path).to_string_lossy().starts_with(PARTIAL)
}

fn unwritable(path: &Path, cause: impl Display) -> Error {
    Error::file(path, format_args!("cannot be written: {cause}"))
}

pub(super) fn file_name(path: &Path) -> &Path {
    path.file_name().map_or(path, Path::new)
}
