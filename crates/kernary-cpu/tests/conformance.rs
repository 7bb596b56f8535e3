//! The conformance suite, on each instruction set.

use std::io::Write;

use kernary_conformance::{Tier, run};
use kernary_core::policy::Overrides;

#[allow(clippy::explicit_write, reason = "the harness would hide what `eprintln!` says")]
fn passes_the_quick_tier(simd: &str) {
    let device = match kernary_cpu::open_with(&Overrides::new().set("cpu", "simd", simd)) {
        Err(error) if simd != "portable" => {
            return writeln!(std::io::stderr(), "skipped {simd}: {error}").unwrap();
        }
        device => device.unwrap(),
    };
    let report = run(&device, Tier::Quick, "", |_| {}).unwrap();
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    assert!(failures.is_empty() && report.passed() > 0, "{}\n{report}", failures.join("\n"));
}

#[test]
fn avx512_conforms() {
    passes_the_quick_tier("avx512");
}

#[test]
fn avx2_conforms() {
    passes_the_quick_tier("avx2");
}

#[test]
fn the_portable_path_conforms() {
    passes_the_quick_tier("portable");
}
