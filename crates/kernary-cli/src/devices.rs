//! `kernary devices`.

use std::collections::BTreeMap;

use anyhow::Result;
use kernary::{Device, Probe};
use serde::Serialize;

use crate::kind;
use crate::output::{JSON_VERSION, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing<'a> {
    version: u32,
    backends: Vec<Backend<'a>>,
    targets: Vec<&'static str>,
}

#[derive(Serialize)]
struct Backend<'a> {
    name: &'static str,
    devices: Vec<Description<'a>>,
    errors: Vec<String>,
    compiler: Option<Compiler>,
    targets: &'static [&'static str],
}

/// A compiler that is loaded at run time, and works with no device.
#[derive(Serialize)]
struct Compiler {
    available: bool,
    description: String,
}

#[derive(Serialize)]
struct Description<'a> {
    name: &'a str,
    model: &'a str,
    architecture: &'a str,
    kind: &'static str,
    #[serde(skip)]
    mark: &'static str,
    memory_bytes: Option<u64>,
    details: BTreeMap<&'a str, &'a str>,
    handicap: Option<&'a str>,
}

impl<'a> From<&'a Probe> for Backend<'a> {
    fn from(probe: &'a Probe) -> Self {
        let compiler = match probe.backend {
            "cuda" => Some(("NVRTC", kernary_cuda::compiler())),
            "rocm" => Some(("hipRTC", kernary_rocm::compiler())),
            _ => None,
        };
        let compiler = compiler.map(|(name, found)| Compiler {
            available: found.is_ok(),
            description: found.map_or_else(|error| error.to_string(), |found| format!("{name} {found}")),
        });
        Self {
            name: probe.backend,
            devices: probe.devices.iter().map(Description::from).collect(),
            errors: probe.errors.iter().map(ToString::to_string).collect(),
            compiler,
            targets: probe.targets,
        }
    }
}

impl<'a> From<&'a Device> for Description<'a> {
    fn from(device: &'a Device) -> Self {
        let info = device.info();
        Self {
            name: &info.name,
            model: &info.model,
            architecture: &info.architecture,
            kind: kind::name(device),
            mark: kind::mark(device),
            memory_bytes: info.memory_bytes,
            details: info.details.iter().map(|(key, value)| (&**key, &**value)).collect(),
            handicap: info.handicap.as_deref(),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let probes = kernary::probe();
    let (backends, targets) = (probes.iter().map(Backend::from).collect(), kernary::target_names());
    if args.json {
        return print_json(&Listing { version: JSON_VERSION, backends, targets });
    }
    print(format_args!("{}\ntargets: {}", describe(&probes), targets.join(", ")))
}

pub fn describe(probes: &[Probe]) -> String {
    let mut lines = Vec::new();
    for backend in probes.iter().map(Backend::from) {
        lines.push(format!("{} backend", backend.name));
        for device in &backend.devices {
            let Description { name, model, architecture, mark, memory_bytes, details, handicap, .. } = device;
            let memory = memory_bytes.map(|bytes| format!(", {:.1} GiB", bytes as f64 / f64::from(1 << 30)));
            lines.push(format!("  {name}: {model}, {architecture}{}{mark}", memory.unwrap_or_default()));
            lines.extend(details.iter().map(|(key, value)| format!("    {key}: {value}")));
            lines.extend(handicap.map(|handicap| format!("    not picked automatically: {handicap}")));
        }
        lines.extend(backend.errors.iter().map(|error| format!("  {error}")));
        lines.extend(backend.compiler.iter().map(|compiler| format!("  compiler: {}", compiler.description)));
    }
    lines.join("\n")
}
