//! The conformance suite, on each instruction set.

use kernary_conformance::{Tier, run};
use kernary_core::Device;

fn passes_the_quick_tier(device: &Device) {
    let report = run(device, Tier::Quick, "", |_| {}).unwrap();
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    assert!(failures.is_empty() && report.passed() > 0, "{}\n{report}", failures.join("\n"));
}

#[test]
fn the_best_instruction_set_conforms() {
    passes_the_quick_tier(&kernary_cpu::open().unwrap());
}

#[test]
fn the_portable_path_conforms() {
    let portable = kernary_core::policy::Overrides::new().set("cpu", "simd", "portable");
    passes_the_quick_tier(&kernary_cpu::open_with(&portable).unwrap());
}
