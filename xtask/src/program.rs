//! The `kernary` program, and the parts of its JSON that the chores read.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::process::{self, Run};

pub struct Program(pub PathBuf);

#[derive(Deserialize)]
pub struct Machine {
    pub backends: Vec<Backend>,
    pub targets: Vec<String>,
}

#[derive(Deserialize)]
pub struct Backend {
    pub name: String,
    pub devices: Vec<Device>,
    pub errors: Vec<String>,
    pub compiler: Option<Compiler>,
}

#[derive(Deserialize)]
pub struct Compiler {
    pub available: bool,
    pub description: String,
}

#[derive(Deserialize)]
pub struct Device {
    pub name: String,
    pub handicap: Option<String>,
}

#[derive(Deserialize)]
pub struct OpSupport {
    pub op: String,
    pub dtype: String,
    pub kernels: Vec<String>,
    pub cases: usize,
    pub accepted: usize,
}

impl Program {
    pub fn build() -> Result<Self> {
        let [path] = process::build("--package kernary-cli", ["kernary"])?;
        Ok(Self(path))
    }

    /// Starts in the caller's folder, so that relative paths mean what the user expects.
    pub fn command(&self) -> Command {
        Command::new(&self.0)
    }

    pub fn machine(&self) -> Result<Machine> {
        self.command().args(["devices", "--json"]).read_json()
    }

    pub fn ops(&self, target: &str) -> Result<Vec<OpSupport>> {
        #[derive(Deserialize)]
        struct Table {
            rows: Vec<OpSupport>,
        }
        Ok(self.command().args(["ops", "--json", "--target", target]).read_json::<Table>()?.rows)
    }
}
