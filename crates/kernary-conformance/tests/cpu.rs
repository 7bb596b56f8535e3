//! The suite on the CPU backend.

use kernary_conformance::{Tier, run};

fn passes(tier: Tier) {
    let report = run(&kernary_cpu::open().unwrap(), tier, "", |_| {}).unwrap();
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    assert!(failures.is_empty(), "{}\n{report}", failures.join("\n"));
    assert!(report.passed() > 400, "{report}");
}

#[test]
fn the_quick_tier_passes() {
    passes(Tier::Quick);
}

#[test]
#[ignore = "takes a minute on two cores; `cargo xtask test --full` runs the full tier"]
fn the_full_tier_passes() {
    passes(Tier::Full);
}
