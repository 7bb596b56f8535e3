//! The `kernary` program, and the parts of its JSON that the chores read.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process::{Artifacts, Run, cargo};

#[derive(Clone)]
pub struct Program(pub PathBuf);

#[derive(Deserialize)]
pub struct Machine {
    pub backends: Vec<Backend>,
}

impl Machine {
    pub fn backend(&self, name: &str) -> Result<&Backend> {
        let found = self.backends.iter().find(|backend| backend.name == name);
        found.with_context(|| format!("the program has no {name} backend"))
    }
}

#[derive(Deserialize)]
pub struct Backend {
    pub name: String,
    pub devices: Vec<Device>,
    pub errors: Vec<String>,
    pub compiler: Option<Compiler>,
    pub targets: Vec<String>,
}

#[derive(Deserialize)]
pub struct Compiler {
    pub available: bool,
    pub description: String,
}

#[derive(Deserialize)]
pub struct Device {
    pub name: String,
    pub kind: Kind,
    pub handicap: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Hardware,
    Software,
    StandIn,
}

impl Device {
    pub fn is_card(&self) -> bool {
        self.kind == Kind::Hardware && self.name != "cpu"
    }

    pub fn label(&self) -> String {
        match self.kind {
            Kind::Hardware => self.name.clone(),
            Kind::Software => format!("the software adapter {}", self.name),
            Kind::StandIn => format!("the stand-in {}", self.name),
        }
    }
}

#[derive(Deserialize)]
pub struct Table {
    /// Empty from a release that gives none.
    #[serde(default)]
    pub evidence: String,
    pub rows: Vec<OpSupport>,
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
        Self::among(&Self::build_with("")?)
    }

    /// Builds the program, the train example, and what these options of cargo's add.
    pub fn build_with(more: &str) -> Result<Artifacts> {
        // This selection resolves features as `cargo test --workspace` does, so no dependency is built twice.
        Artifacts::of(&mut cargo(&format!(
            "build --workspace --bin kernary --example train --example generate {more}"
        )))
    }

    pub fn among(artifacts: &Artifacts) -> Result<Self> {
        artifacts.program("kernary").map(Self)
    }

    /// Starts in the caller's folder, so that relative paths mean what the user expects.
    pub fn command(&self) -> Command {
        Command::new(&self.0)
    }

    pub fn machine(&self) -> Result<Machine> {
        self.command().args(["devices", "--json"]).read_json()
    }

    pub fn ops(&self, target: &str) -> Result<Table> {
        let mut command = self.command();
        command.args(["ops", "--json", "--target", target]).env_remove("KERNARY_POLICY");
        command.read_json()
    }
}
