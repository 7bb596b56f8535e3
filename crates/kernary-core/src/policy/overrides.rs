//! What a user changes.

use std::path::Path;

use super::setting::Given;
use super::{Origin, Value, file, nearest};
use crate::Result;

/// Values that replace the defaults, in a section for each backend.
///
/// Keys and values are checked when a device or a target is made with them.
///
/// ```
/// use kernary::policy::{self, Overrides};
///
/// let error = policy::open_with("cpu", &Overrides::new().set("cpu", "thraeds", 2)).unwrap_err();
/// assert!(error.to_string().ends_with("the nearest is `threads`"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Each backend that is named, even with no entries.
    pub(super) sections: Vec<(String, Origin)>,
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub backend: String,
    pub key: String,
    pub given: Given,
    /// Whether it may set an unsafe list.
    pub is_trusted: bool,
}

impl Overrides {
    /// None: every backend keeps its defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Those in a TOML file.
    ///
    /// The file is trusted as a library on the loader's path is: its `unsafe_` keys reach the device's compiler
    /// unchecked, and can make kernels that break memory safety. No other key can.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        file::read(path.as_ref())
    }

    /// Those in the file that `KERNARY_POLICY` names, or none if it is unset.
    pub fn from_env() -> Result<Self> {
        crate::env::policy()
            .map_or_else(|| Ok(Self::new()), |path| file::read_named_by("KERNARY_POLICY", &path))
    }

    /// Replaces the value of `key` for `backend`. The `unsafe_` keys need [`set_unchecked`](Self::set_unchecked).
    pub fn set(self, backend: &str, key: &str, value: impl Into<Value>) -> Self {
        self.replace(backend, key, value.into(), false)
    }

    /// As [`set`](Self::set), for any key.
    ///
    /// # Safety
    /// Kernels compiled with these options must still touch only their operands. A flag that defines a macro,
    /// includes a file, or changes the architecture or the width of a wave can break that.
    #[allow(unsafe_code, reason = "the caller vouches for what a compiler is told")]
    pub unsafe fn set_unchecked(self, backend: &str, key: &str, value: impl Into<Value>) -> Self {
        self.replace(backend, key, value.into(), true)
    }

    fn replace(mut self, backend: &str, key: &str, value: Value, is_trusted: bool) -> Self {
        if !self.has_section(backend) {
            self.sections.push((backend.into(), Origin::Program));
        }
        self.entries.retain(|entry| entry.backend != backend || entry.key != key);
        let given = Given::new(value, Origin::Program);
        self.entries.push(Entry { backend: backend.into(), key: key.into(), given, is_trusted });
        self
    }

    /// Whether there is a section for `backend`.
    #[doc(hidden)]
    pub fn has_section(&self, backend: &str) -> bool {
        self.sections.iter().any(|(name, _)| name == backend)
    }

    /// Fails if a section is for none of `backends`. A backend reads only its own, so it cannot tell.
    #[doc(hidden)]
    pub fn require_backends_among(&self, backends: &[&str]) -> Result<()> {
        match self.sections.iter().find(|(name, _)| !backends.contains(&&**name)) {
            None => Ok(()),
            Some((name, origin)) => Err(origin.error(format_args!(
                "the section is `{name}`, but must be one of {backends:?}{}",
                nearest(name, backends.iter().copied())
            ))),
        }
    }
}
