//! Compiled kernels on disk.

use std::cmp::Reverse;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::Result;

const CHECKSUM_BYTES: usize = 32;
/// How the name of an entry starts while it is being written.
const PARTIAL_PREFIX: &str = ".tmp";
/// A partial entry of this age has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// The most that a backend's entries take.
const LIMIT_BYTES: u64 = 1 << 30;
/// A sweep leaves this part of the limit free, and the next comes before half of that is written.
const FREE_PART: u64 = 8;

/// A folder of compiled kernels that racing processes can share.
///
/// An entry is named by a hash of all that went into it, appears by an atomic rename, and carries a
/// checksum. A corrupt, full or read-only cache costs a compile, never an error. Past 1 GiB, the entries
/// that were read longest ago make room.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: Option<PathBuf>,
    limit_bytes: u64,
    /// What may still be written before the next sweep.
    allowance: Arc<Mutex<u64>>,
}

impl DiskCache {
    /// The subfolder `backend` of `KERNARY_CACHE_DIR`, or else of `kernary` in the user's cache folder.
    pub fn for_backend(backend: &str) -> Self {
        let folder = crate::env::cache_dir().map(|root| root.join(backend));
        Self { folder, limit_bytes: LIMIT_BYTES, allowance: Arc::default() }
    }

    /// The entry for `key`, if it is stored and whole.
    pub fn get(&self, key: &[&str]) -> Option<Vec<u8>> {
        let name = digest(key);
        let path = self.folder.as_ref()?.join(&name);
        load(&path, &name).inspect(|_| log::debug!("disk cache hit: {}", path.display()))
    }

    /// The entry for `key`, compiled and stored if need be. The key must cover the source, the flags, the
    /// architecture and the compiler's version.
    pub fn get_or_compile(&self, key: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return compile() };
        if let Some(code) = self.get(key) {
            return Ok(code);
        }
        let code = compile()?;
        self.make_room(folder, (code.len() + CHECKSUM_BYTES) as u64);
        if let Err(error) = store(folder, &digest(key), &code) {
            log::info!("cannot cache a kernel in {}: {error}", folder.display());
        }
        Ok(code)
    }

    fn make_room(&self, folder: &Path, bytes: u64) {
        let mut allowance = self.allowance.lock().unwrap_or_else(PoisonError::into_inner);
        *allowance = allowance.checked_sub(bytes).unwrap_or_else(|| {
            let free = self.limit_bytes / FREE_PART;
            sweep(folder, self.limit_bytes.saturating_sub(free + bytes));
            free / 2
        });
    }
}

/// The SHA-256 of a list, in hexadecimal.
pub fn digest(parts: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn checksum(name: &str, code: &[u8]) -> [u8; CHECKSUM_BYTES] {
    Sha256::new().chain_update(name).chain_update(code).finalize().into()
}

fn load(path: &Path, name: &str) -> Option<Vec<u8>> {
    // Opening a named pipe would never return.
    let mut code = path.is_file().then(|| fs::read(path))?.ok()?;
    let stored = code.split_off(code.len().checked_sub(CHECKSUM_BYTES)?);
    (stored == checksum(name, &code)).then_some(code)
}

fn store(folder: &Path, name: &str, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Opened like any other file, not owner-only, so that a cache baked into an image serves every user.
    let mut file =
        tempfile::Builder::new().prefix(PARTIAL_PREFIX).make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(code)?;
    file.write_all(&checksum(name, code))?;
    let path = folder.join(name);
    // A rename replaces anything but a folder. One that holds something is not ours to remove.
    if path.is_dir() {
        fs::remove_dir(&path).ok();
    }
    file.persist(path)?;
    Ok(())
}

/// Removes what killed processes left half written, and the entries beyond the `kept_bytes` that were read last.
fn sweep(folder: &Path, kept_bytes: u64) {
    let mut entries = Vec::new();
    for file in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, Ok(metadata)) = (file.file_name().into_encoded_bytes(), file.metadata()) else { continue };
        let written = metadata.modified().ok();
        if name.starts_with(PARTIAL_PREFIX.as_bytes()) {
            if written.and_then(|time| time.elapsed().ok()).is_some_and(|age| age > ABANDONED_AFTER) {
                fs::remove_file(file.path()).ok();
            }
        } else if name.len() == 2 * CHECKSUM_BYTES && name.iter().all(u8::is_ascii_hexdigit) {
            entries.push((Reverse(written.max(metadata.accessed().ok())), metadata.len(), file.path()));
        }
    }
    entries.sort();
    let mut total = 0;
    for (_, bytes, path) in entries {
        total += bytes;
        if total > kept_bytes {
            fs::remove_file(path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetch(folder: &Path, key: &[&str], fresh: &[u8]) -> Vec<u8> {
        cache(folder, LIMIT_BYTES).get_or_compile(key, || Ok(fresh.to_vec())).unwrap()
    }

    fn cache(folder: &Path, limit_bytes: u64) -> DiskCache {
        DiskCache { folder: Some(folder.into()), limit_bytes, allowance: Arc::default() }
    }

    #[test]
    fn it_keeps_under_its_limit_and_spares_what_is_read_and_what_is_not_its_own() {
        let (folder, limit) = (tempfile::tempdir().unwrap(), 100_000);
        let (cache, foreign) = (cache(folder.path(), limit), folder.path().join("notes"));
        fs::write(&foreign, "").unwrap();
        fetch(folder.path(), &["in use"], b"first");
        let read = fs::FileTimes::new().set_accessed(std::time::SystemTime::now() + ABANDONED_AFTER);
        let in_use = fs::File::options().write(true).open(folder.path().join(digest(["in use"])));
        in_use.unwrap().set_times(read).unwrap();
        let total =
            || fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        for size in (0..300).map(|turn| 1000 + 17 * turn) {
            cache.get_or_compile(&[&size.to_string()], || Ok(vec![0; size])).unwrap();
            assert!(limit >= total());
        }
        assert!(limit / 2 < total() && foreign.exists());
        assert_eq!(fetch(folder.path(), &["in use"], b"second"), b"first");
    }

    #[test]
    fn an_entry_is_reused_for_its_own_key_alone() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(fetch(folder.path(), &["ab", "c"], b"first"), b"first");
        assert_eq!(fetch(folder.path(), &["ab", "c"], b"second"), b"first");
        assert_eq!(fetch(folder.path(), &["a", "bc"], b"third"), b"third");
    }

    #[test]
    fn a_damaged_entry_is_compiled_again_and_replaced() {
        let folder = tempfile::tempdir().unwrap();
        for damage in [&b""[..], &[7; 100]] {
            fs::write(folder.path().join(digest(["k"])), damage).unwrap();
            assert_eq!(fetch(folder.path(), &["k"], b"fresh"), b"fresh");
            assert_eq!(fetch(folder.path(), &["k"], b"unused"), b"fresh");
        }
    }

    #[test]
    fn an_unwritable_folder_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(fetch(&file.path().join("below a file"), &["k"], b"fresh"), b"fresh");
    }

    #[test]
    fn racing_writers_leave_one_whole_entry() {
        let (folder, code) = (tempfile::tempdir().unwrap(), vec![3; 1 << 20]);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(fetch(folder.path(), &["k"], &code), code));
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(fetch(folder.path(), &["k"], b"unused"), code);
    }
}
