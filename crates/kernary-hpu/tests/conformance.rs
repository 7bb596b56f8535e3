//! The conformance suite and the recorded answers, on the stand-in for each card.

mod support;

use std::path::Path;

use kernary_conformance::{Report, Tier, replay, run};
use kernary_core::Device;
use kernary_core::policy::Overrides;

fn check(overrides: &Overrides, work: impl FnOnce(&Device) -> kernary_core::Result<Report>) -> Report {
    let report = work(&kernary_hpu::open_with(0, overrides).unwrap()).unwrap();
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    assert!(failures.is_empty() && report.passed() > 0, "{}\n{report}", failures.join("\n"));
    assert_eq!((support::violations(), support::leaks()), (0, Vec::new()));
    println!("{report}");
    report
}

/// Each case runs on every kernel that takes it, so this covers the fused and the elementary graphs.
#[test]
#[ignore = "slow, and `cargo xtask test-backend hpu --stand-in` runs the same cases"]
fn the_quick_tier_passes() {
    for card in support::each_card() {
        card.run(|| drop(check(&Overrides::new(), |device| run(device, Tier::Quick, "", |_| {}))));
    }
}

#[test]
fn the_recorded_answers_are_given_with_and_without_the_fused_kernels() {
    let answers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/answers.safetensors");
    for (overrides, may_fuse) in
        [(Overrides::new(), true), (Overrides::new().set("hpu", "forbid", ["*/fused"]), false)]
    {
        for card in support::each_card() {
            card.run(|| {
                let report = check(&overrides, |device| replay(device, &answers, None, |_| {}));
                assert_eq!((report.passed(), report.outcomes().len()), (41, 41), "{report}");
                let is_fused = support::kernels().iter().any(|guid| guid.starts_with("rms_norm"));
                assert_eq!(is_fused, may_fuse);
            });
        }
    }
}
