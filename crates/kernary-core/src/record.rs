//! A file of the distinct calls that programs have made, from which a bundle is compiled.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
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
            let earlier = if path.exists() { contents(path)? } else { Vec::new() };
            let earlier = String::from_utf8(earlier).map_err(|_| io::Error::other("must be UTF-8"))?;
            let opening = match earlier.as_str() {
                "" => format!("{HEADER}\n"),
                text => calls(text).map(|_| if text.ends_with('\n') { "" } else { "\n" })?.into(),
            };
            let mut file = File::options().append(true).create(true).open(path)?;
            file.write_all(opening.as_bytes()).map(|()| file)
        };
        let file =
            open().map_err(|error| Error::file(path, format!("{error} (it is named in KERNARY_RECORD)")))?;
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
    let read = || -> io::Result<_> {
        let bytes = contents(path)?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        // Records may be joined.
        let mut seen = HashSet::from([HEADER]);
        let distinct = calls(&text)?.filter(|(_, line)| seen.insert(line));
        Ok(Vec::from_iter(distinct.map(|(number, line)| (number, line.into()))))
    };
    read().map_err(|error| Error::file(path, error))
}

fn contents(path: &Path) -> io::Result<Vec<u8>> {
    let facts = fs::metadata(path)?;
    if !facts.is_file() || facts.len() > MOST_BYTES {
        return Err(io::Error::other(format!("must be a regular file of at most {} MiB", MOST_BYTES >> 20)));
    }
    fs::read(path)
}

/// The numbered lines after the header, less comments and byte order marks.
fn calls(text: &str) -> io::Result<impl Iterator<Item = (usize, &str)>> {
    let lines = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim_start_matches('\u{feff}').trim());
    let mut lines = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
    let flaw = match lines.next().map(|(_, first)| first) {
        Some(HEADER) => return Ok(lines),
        Some(other) if other.starts_with(FORMAT) => {
            format!("is a `{other:.64}`, but this release reads only `{HEADER}`")
        }
        _ => format!("is not a record, which starts with `{HEADER}`"),
    };
    Err(io::Error::other(flaw))
}
