//! Builds a stand-in for a vendor's library and selects it, for tests and for xtask.
//!
//! A stand-in is built under a name that no loader looks for. It is found only by a process whose
//! `KERNARY_LIBRARY_PATH` starts with a folder of links that give it the vendor's names.

mod child;
pub mod cuda;
mod folder;
pub mod hip;
pub mod synapse;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

/// A stand-in with its settings. Nothing is built until it is needed.
#[derive(Clone, Debug)]
pub struct StandIn {
    package: &'static str,
    file_names: Vec<&'static str>,
    settings: BTreeMap<&'static str, OsString>,
}

impl StandIn {
    /// The library of `package`, to be loaded under each of `file_names`. They share one copy of its state.
    fn new(package: &'static str, file_names: &[&'static str]) -> Self {
        Self { package, file_names: file_names.into(), settings: BTreeMap::new() }
    }

    /// Adds an environment variable, or replaces it.
    pub fn with(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.settings.insert(name, value.into());
        self
    }

    /// Builds the stand-in, and returns the folder that holds it under the vendor's names.
    pub fn folder(&self) -> Result<PathBuf> {
        folder::lay_out(self.package, &self.file_names)
    }

    /// Builds the stand-in, and returns the environment variables that select it.
    pub fn variables(&self) -> Result<BTreeMap<&'static str, OsString>> {
        // No other folder is kept: a real library there could be mixed with the stand-in.
        let mut variables = BTreeMap::from([("KERNARY_LIBRARY_PATH", self.folder()?.into())]);
        variables.extend(self.settings.clone());
        Ok(variables)
    }
}
