//! What the conformance suite cannot see. The tests that need an adapter are ignored unless asked for.

mod device;
mod fences;
mod first_use;
mod headers;
mod latitude;
mod limits;
mod long_sums;
mod loops;
mod shared;
mod stripes;
mod translation;

use std::sync::Arc;

use kernary_conformance::{Report, Tier, run};
use kernary_core::{Device, Result, Target};

use crate::accelerator::Wgpu;
use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::recipe::{Builder, Gpu};
use crate::runtime::{Runtime, Setup};

fn open(baseline: Option<wgpu::Limits>) -> (Device, Arc<Runtime>) {
    open_as(&Setup::new(baseline))
}

fn open_as(setup: &Setup) -> (Device, Arc<Runtime>) {
    let accelerator = Wgpu::open(0, setup, &Default::default()).unwrap();
    let runtime = Arc::clone(&accelerator.runtime);
    (Device::new(accelerator), runtime)
}

/// A target with no device, whose builds show each shader to `inspect`.
fn inspecting(
    capabilities: Capabilities,
    inspect: fn(&Dispatch, &str, &Capabilities) -> Result<()>,
) -> Target {
    let gpu = Gpu { capabilities, builder: Builder::Offline(inspect) };
    crate::ops::target("webgpu", &gpu, &Default::default()).unwrap()
}

fn assert_success(report: &Report) {
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    assert!(failures.is_empty() && report.passed() > 0, "{}\n{report}", failures.join("\n"));
}

fn assert_conforms(device: &Device, tier: Tier, filters: &[&str]) {
    filters.iter().for_each(|filter| assert_success(&run(device, tier, filter, |_| {}).unwrap()));
}

/// The names and texts of the files in `kernels/wgsl/ops`.
fn op_files() -> impl Iterator<Item = (String, String)> {
    let entries =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("KERNELS"), "/ops")).unwrap();
    entries.map(Result::unwrap).map(|entry| {
        (format!("ops/{}", entry.file_name().display()), std::fs::read_to_string(entry.path()).unwrap())
    })
}
