//! Standard output, progress and output files.

use std::fmt::Display;
use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tempfile::NamedTempFile;

/// In every JSON document. Fields may be added under one version, but never removed or redefined.
pub const JSON_VERSION: u32 = 1;

/// Prints a line. If the reader has gone, work carries on, so that files and the exit status stay true.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a line on standard error, whose own failure has nowhere to be reported.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// A bar on standard error if that is a terminal, and otherwise a plain line now and then.
pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    const LINE_INTERVAL: Duration = Duration::from_secs(10);

    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{elapsed:>4} {bar:24} {pos}/{len} {wide_msg}");
        let bar = ProgressBar::new(0).with_style(style.expect("the template is well formed"));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn show(&mut self, done: usize, total: usize, doing: &str) {
        self.bar.update(|state| {
            state.set_len(total as u64);
            state.set_pos(done as u64);
        });
        self.bar.set_message(doing.to_owned());
        if !io::stderr().is_terminal() && self.last_line.elapsed() > Self::LINE_INTERVAL {
            self.last_line = Instant::now();
            note(format_args!("[{done}/{total}] {doing}"));
        }
    }

    /// Prints a line on standard output, clear of the bar.
    pub fn print(&self, line: impl Display) -> Result<()> {
        self.bar.suspend(|| print(line))
    }

    /// Removes the bar and prints a last line.
    pub fn finish(self, line: impl Display) -> Result<()> {
        self.bar.finish_and_clear();
        print(line)
    }
}

static SPARED: OnceLock<PathBuf> = OnceLock::new();

/// A file to be written once the work is done.
pub struct OutputFile {
    path: PathBuf,
    /// A pipe or a device, which must be written to rather than replaced.
    is_stream: bool,
}

impl OutputFile {
    /// Fails now if writing would fail later for a reason that can be seen now.
    pub fn new(path: &Path) -> Result<Self> {
        let file = Self::check(path).with_context(|| format!("cannot write {}", path.display()))?;
        SPARED.get().into_iter().try_for_each(|spared| file.require_distinct(spared))?;
        Ok(file)
    }

    /// Names the one file that every command reads, so that none writes it.
    pub fn spare(path: PathBuf) {
        SPARED.get_or_init(|| path);
    }

    /// The path, for code that replaces the file by itself.
    pub fn regular_path(&self) -> Result<&Path> {
        ensure!(!self.is_stream, "cannot write {}: a case file must be a regular file", self.path.display());
        Ok(&self.path)
    }

    /// Fails if writing this file would destroy `other`.
    pub fn require_distinct(&self, other: &Path) -> Result<()> {
        let same = self.path == other.canonicalize().unwrap_or_else(|_| other.into());
        ensure!(!same, "{} is named twice, so it would be overwritten", self.path.display());
        Ok(())
    }

    fn check(path: &Path) -> Result<Self> {
        let names_folder = path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
        ensure!(!path.is_dir() && !names_folder, "it is a folder");
        let file = match fs::metadata(path) {
            Ok(found) if !found.is_file() => return Ok(Self { path: path.into(), is_stream: true }),
            Ok(found) => {
                ensure!(!found.permissions().readonly(), "it is read-only");
                // Replaces what a link points at, not the link.
                Self { path: path.canonicalize()?, is_stream: false }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let path = std::path::absolute(path)?;
                let (folder, name) = path.parent().zip(path.file_name()).context("it names no file")?;
                ensure!(folder.is_dir(), "there is no folder {}", folder.display());
                Self { path: folder.canonicalize()?.join(name), is_stream: false }
            }
            Err(error) => return Err(error.into()),
        };
        file.temporary()?;
        Ok(file)
    }

    fn temporary(&self) -> Result<NamedTempFile> {
        let folder = self.path.parent().context("it names no file")?;
        // Opened by hand, since tempfile's own files are private to their owner.
        Ok(tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?)
    }

    pub fn write_json(&self, value: &impl Serialize) -> Result<()> {
        self.write((serde_json::to_string_pretty(value)? + "\n").as_bytes())
    }

    /// Replaces the file whole, or leaves it as it was.
    pub fn write(&self, contents: &[u8]) -> Result<()> {
        let write = || -> Result<()> {
            if self.is_stream {
                return Ok(fs::write(&self.path, contents)?);
            }
            let mut temporary = self.temporary()?;
            temporary.write_all(contents)?;
            temporary.as_file().sync_all()?;
            temporary.persist(&self.path).map_err(|failure| failure.error)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
