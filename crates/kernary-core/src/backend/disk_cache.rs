//! Compiled kernels on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::Result;

const CHECKSUM_BYTES: usize = 32;

/// A folder of compiled kernels that racing processes can share.
///
/// An entry is named by a hash of all that went into it, appears by an atomic rename, and carries a
/// checksum. A corrupt, full or read-only cache costs a compile, never an error.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// The subfolder `backend` of [`env::cache_dir`](crate::env::cache_dir).
    pub fn for_backend(backend: &str) -> Self {
        Self { folder: crate::env::cache_dir().map(|root| root.join(backend)) }
    }

    /// The entry for `key`, compiled and stored if need be. The key must cover the source, the flags, the
    /// architecture and the compiler's version.
    pub fn get_or_compile(&self, key: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return compile() };
        let name = entry_name(key);
        let path = folder.join(&name);
        if let Some(code) = load(&path, &name) {
            log::debug!("disk cache hit: {}", path.display());
            return Ok(code);
        }
        let code = compile()?;
        if let Err(error) = store(folder, &name, &code) {
            log::info!("cannot cache a kernel in {}: {error}", folder.display());
        }
        Ok(code)
    }
}

fn entry_name(key: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in key {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn checksum(name: &str, code: &[u8]) -> [u8; CHECKSUM_BYTES] {
    Sha256::new().chain_update(name).chain_update(code).finalize().into()
}

fn load(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut code = fs::read(path).ok()?;
    let stored = code.split_off(code.len().checked_sub(CHECKSUM_BYTES)?);
    (stored == checksum(name, &code)).then_some(code)
}

fn store(folder: &Path, name: &str, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Opened like any other file, not owner-only, so that a cache baked into an image serves every user.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(code)?;
    file.write_all(&checksum(name, code))?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetch(folder: &Path, key: &[&str], fresh: &[u8]) -> Vec<u8> {
        DiskCache { folder: Some(folder.into()) }.get_or_compile(key, || Ok(fresh.to_vec())).unwrap()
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
            fs::write(folder.path().join(entry_name(&["k"])), damage).unwrap();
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
