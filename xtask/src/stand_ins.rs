//! `cargo xtask stand-in`, and the configurations of the stand-ins that are tested.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use stand_in_setup::{StandIn, hip, synapse};

use crate::process::{Run, command};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = BACKENDS)]
    backend: String,
    /// The architecture to pose as, such as `gfx1100` or `gaudi3` [default: gfx942 or gaudi2]
    #[arg(long, value_name = "T")]
    target: Option<String>,
    /// Leave rocBLAS out, so that kernary's own products serve
    #[arg(long)]
    no_rocblas: bool,
}

/// Those that have a stand-in.
pub const BACKENDS: [&str; 2] = ["rocm", "hpu"];

const ROCM_TARGETS: &[&str] = &["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"];

pub type Variables = BTreeMap<&'static str, OsString>;

/// One way to set a stand-in up.
#[derive(Clone)]
pub struct Configuration {
    pub name: String,
    pub stand_in: StandIn,
    /// The usual configurations between them reach both wave widths and every kernel.
    pub is_usual: bool,
}

pub fn configurations(backend: &str) -> Result<Vec<Configuration>> {
    let rocm = |target, rocblas| Configuration {
        name: format!("the stand-in for {target} {} rocBLAS", if rocblas { "with" } else { "without" }),
        stand_in: hip::stand_in(target, rocblas),
        is_usual: rocblas == (target == hip::TARGETS[0]),
    };
    let hpu = |target| Configuration {
        name: format!("the stand-in for {target}"),
        stand_in: synapse::stand_in(target),
        is_usual: target == synapse::TARGETS[0],
    };
    Ok(match backend {
        "rocm" => hip::TARGETS.iter().flat_map(|&target| [rocm(target, true), rocm(target, false)]).collect(),
        "hpu" => synapse::TARGETS.iter().copied().map(hpu).collect(),
        _ => bail!("{backend:?} has no stand-in; only {BACKENDS:?} do"),
    })
}

/// Whether the stand-in of `backend` can run here, or else what it needs.
pub fn find_tools(backend: &str) -> Result<(), &'static str> {
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        return Err("the stand-ins need Linux on x86-64");
    }
    let compiler = std::env::var_os("HIP_STAND_IN_CXX").unwrap_or("g++".into());
    if backend == "rocm" && !command(compiler, "--version").works() {
        return Err("install g++, with which the stand-in for HIP compiles kernels");
    }
    Ok(())
}

pub fn print_variables(Args { backend, target, no_rocblas }: &Args) -> Result<()> {
    let is_rocm = backend == "rocm";
    ensure!(is_rocm || !no_rocblas, "--no-rocblas applies to rocm alone");
    let (usual, known) =
        if is_rocm { (hip::TARGETS[0], ROCM_TARGETS) } else { (synapse::TARGETS[0], synapse::TARGETS) };
    let target = target.as_deref().unwrap_or(usual);
    ensure!(known.contains(&target), "--target is {target:?}, but must be one of {known:?}");
    find_tools(backend).map_err(anyhow::Error::msg)?;
    let stand_in = if is_rocm { hip::stand_in(target, !no_rocblas) } else { synapse::stand_in(target) };
    for (name, value) in stand_in.variables()? {
        println!("{name}={}", value.display());
    }
    Ok(())
}
