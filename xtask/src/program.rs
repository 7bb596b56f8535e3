//! The `kernary` program, and the parts of its JSON that the chores read.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process::{self, Run};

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
    pub fn label(&self) -> String {
        match self.kind {
            Kind::Hardware => self.name.clone(),
            Kind::Software => format!("the software adapter {}", self.name),
            Kind::StandIn => format!("the stand-in {}", self.name),
        }
    }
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
        Ok(Self::build_with_example()?.0)
    }

    /// Also gives the path of the train example.
    pub fn build_with_example() -> Result<(Self, PathBuf)> {
        // This selection resolves features as `cargo test --workspace` does, so no dependency is built twice.
        let [program, train] =
            process::build("build --workspace --bin kernary --example train", ["kernary", "train"])?;
        Ok((Self(program), train))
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
        let mut command = self.command();
        command.args(["ops", "--json", "--target", target]).env_remove("KERNARY_POLICY");
        Ok(command.read_json::<Table>()?.rows)
    }
}
