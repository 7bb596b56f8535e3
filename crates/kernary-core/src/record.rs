//! A file of the distinct calls that programs have made, from which a bundle is compiled.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::backend::{Problem, Value};
use crate::{Error, Result, notation};

const FORMAT: &str = "kernary record ";
const HEADER: &str = "kernary record 1";
const MOST_BYTES: u64 = 256 << 20;

pub(crate) struct Record {
    path: PathBuf,
    file: File,
    noted: Mutex<HashSet<Problem>>,
}

impl Record {
    /// Adds to the file. Each line is one write, so processes can share it.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            if path.exists() && !path.is_file() {
                return Err(io::Error::other("is not a regular file, which KERNARY_RECORD must name"));
            }
            let (mut file, mut start) =
                (File::options().read(true).append(true).create(true).open(path)?, Vec::new());
            (&file).take(HEADER.len() as u64 + 1).read_to_end(&mut start)?;
            if start.is_empty() {
                file.write_all(format!("{HEADER}\n").as_bytes())?;
            } else if start.trim_ascii_end() != HEADER.as_bytes() {
                return Err(io::Error::other(format!(
                    "does not start with `{HEADER}`, so no calls are added to it"
                )));
            }
            Ok(file)
        };
        let file = open().map_err(|error| Error::file(path, error))?;
        Ok(Self { path: path.into(), file, noted: Mutex::default() })
    }

    pub fn note(&self, problem: &Problem, values: &[Value]) -> Result<()> {
        let mut noted = self.noted.lock().unwrap_or_else(PoisonError::into_inner);
        if !noted.contains(problem) {
            let line = notation::write(problem, values) + "\n";
            (&self.file).write_all(line.as_bytes()).map_err(|error| Error::file(&self.path, error))?;
            noted.insert(problem.clone());
        }
        Ok(())
    }
}

/// The distinct calls in a record, each with the number of its line.
pub fn read(path: &Path) -> Result<Vec<(usize, String)>> {
    let refuse = |message: String| Error::file(path, message);
    let facts = fs::metadata(path).map_err(|error| refuse(error.to_string()))?;
    if !facts.is_file() || facts.len() > MOST_BYTES {
        return Err(refuse(format!("must be a regular file of at most {} MiB", MOST_BYTES >> 20)));
    }
    let bytes = fs::read(path).map_err(|error| refuse(error.to_string()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    let mut lines = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
    match lines.next().map(|(_, first)| first) {
        Some(HEADER) => {}
        Some(other) if other.starts_with(FORMAT) => {
            return Err(refuse(format!("is a `{other}`, but this release reads only `{HEADER}`")));
        }
        _ => {
            return Err(refuse(format!("is not a record, which starts with `{HEADER}`; see KERNARY_RECORD")));
        }
    }
    // Records may be joined.
    let mut seen = HashSet::from([HEADER]);
    Ok(lines.filter(|(_, line)| seen.insert(line)).map(|(number, line)| (number, line.into())).collect())
}
