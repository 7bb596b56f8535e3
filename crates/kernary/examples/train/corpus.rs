//! Text, and batches cut from it.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, mem};

use anyhow::{Context, Result, ensure};
use kernary::{Device, Tensor};

use crate::model::CONTEXT;

const MIN_BYTES: usize = 20;
/// Far more than a run has time to see. The rest of a longer file is left unread.
const MAX_BYTES: usize = 64 << 20;
/// The most sequences that a reported loss averages over.
const SAMPLE: usize = 128;
/// The target of a position that does not count.
const IGNORED: i32 = -100;

/// Bytes of any kind. The last tenth is held out of training.
pub struct Corpus {
    name: String,
    bytes: Vec<u8>,
}

pub struct Batch {
    /// Sequences of `CONTEXT` bytes, one after another.
    pub bytes: Tensor,
    /// The byte after each.
    pub targets: Tensor,
    /// What the summed loss is divided by. It is the same on every rank, even if their shares differ.
    pub divisor: Tensor,
}

impl Corpus {
    pub fn read(path: &Path) -> Result<Self> {
        let saved = read_start(path)?;
        let mut bytes = plain_text(&saved);
        let cut = if saved.len().max(bytes.len()) > MAX_BYTES { "the start of " } else { "" };
        bytes.truncate(MAX_BYTES);
        Self::new(format!("{cut}{}", path.display()), bytes)
    }

    /// README.md and docs/*.md of the checkout that this example is in.
    pub fn project_docs() -> Result<Self> {
        let starts = [
            env::var_os("CARGO_MANIFEST_DIR").map(PathBuf::from),
            env::current_exe().ok(),
            env::current_dir().ok(),
        ];
        let root = (starts.iter().flatten().flat_map(|start| start.ancestors()))
            .find(|folder| folder.join("crates/kernary").is_dir() && folder.join("docs").is_dir())
            .context("kernary's docs are not here, so name a text file to learn")?;
        let mut paths = vec![root.join("README.md")];
        for entry in fs::read_dir(root.join("docs"))? {
            paths.push(entry?.path());
        }
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "md") && path.is_file());
        paths.sort();
        let mut texts = paths.iter().map(|path| read_start(path)).collect::<Result<Vec<_>>>()?;
        // A generated table is so repetitive that it would flatter the loss.
        texts.retain(|text| !text.starts_with(b"<!-- Generated"));
        Self::new("kernary's README and docs".into(), plain_text(&texts.concat()))
    }

    fn new(name: String, bytes: Vec<u8>) -> Result<Self> {
        let len = bytes.len();
        ensure!(len >= MIN_BYTES, "{name} has {len} bytes, but training needs at least {MIN_BYTES}");
        Ok(Self { name, bytes })
    }

    fn training(&self) -> Range<usize> {
        0..self.bytes.len() - self.bytes.len() / 10
    }

    /// The loss, in bits per byte, of the best model that ignores context.
    pub fn entropy(&self) -> f64 {
        let mut counts = [0u32; 256];
        self.bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        let shares = counts.iter().filter(|&&n| n > 0).map(|&n| f64::from(n) / self.bytes.len() as f64);
        shares.map(|share| share * share.recip().log2()).sum()
    }

    /// One rank's share of a batch. Every rank draws the whole of it, to stay in step.
    pub fn random_batch(
        &self,
        dev: &Device,
        sequences: usize,
        (rank, ranks): (usize, usize),
        rng: &mut fastrand::Rng,
    ) -> Result<Batch> {
        let end = self.training().end;
        let (len, last_start) = (CONTEXT.min(end), end.saturating_sub(CONTEXT) as u32);
        let starts = Vec::from_iter((0..sequences).map(|_| rng.u32(..=last_start) as usize));
        let share = self.batch(dev, starts.into_iter().skip(rank).step_by(ranks), end)?;
        Ok(Batch { divisor: dev.upload(&[(sequences * len) as f32 / ranks as f32], &[])?, ..share })
    }

    /// Evenly spaced sequences of the training text, and of the held-out text.
    pub fn samples(&self, dev: &Device) -> Result<[Batch; 2]> {
        let sample = |part: Range<usize>| {
            self.batch(dev, part.clone().step_by(part.len().div_ceil(SAMPLE).max(CONTEXT)), part.end)
        };
        Ok([sample(self.training())?, sample(self.training().end..self.bytes.len())?])
    }

    /// The `CONTEXT` bytes before `position`. Zeros stand in for what lies outside the text.
    fn before(&self, position: usize) -> impl Iterator<Item = i32> {
        let byte = move |distance| position.checked_sub(distance).and_then(|at: usize| self.bytes.get(at));
        (1..=CONTEXT).rev().map(move |distance| byte(distance).map_or(0, |&byte| byte.into()))
    }

    /// The end of the training text, for the model to go on from.
    pub fn prompt(&self) -> Vec<i32> {
        self.before(self.training().end).collect()
    }

    /// Sequences whose targets go from each of `starts` on, and count up to `end`.
    fn batch(&self, dev: &Device, starts: impl Iterator<Item = usize>, end: usize) -> Result<Batch> {
        let (mut bytes, mut targets) = (Vec::new(), Vec::new());
        for start in starts {
            bytes.extend(self.before(start + CONTEXT - 1));
            targets.extend(
                (start..start + CONTEXT).map(|at| if at < end { self.bytes[at].into() } else { IGNORED }),
            );
        }
        let counted = targets.iter().filter(|&&target| target != IGNORED).count();
        Ok(Batch {
            bytes: dev.upload(&bytes, &[bytes.len()])?,
            targets: dev.upload(&targets, &[targets.len()])?,
            divisor: dev.upload(&[counted as f32], &[])?,
        })
    }
}

/// Reads one byte past the limit, which tells a file that was cut short.
fn read_start(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// Undoes what editors add, so that a text gives one result however it was saved: a byte order mark, the UTF-16
/// that one announces, and CR or CRLF for LF.
fn plain_text(saved: &[u8]) -> Vec<u8> {
    let from_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units).into_bytes()
    };
    let mut text = match saved {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => rest.to_vec(),
    };
    let mut previous = 0;
    text.retain(|&byte| [mem::replace(&mut previous, byte), byte] != *b"\r\n");
    text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    text
}

impl fmt::Display for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} bytes with the last tenth held out", self.name, self.bytes.len())
    }
}
