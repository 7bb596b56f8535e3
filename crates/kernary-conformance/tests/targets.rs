//! What the suite says of a target with no device. Each backend runs the cases in its own tests.

use kernary_conformance::{Tier, compile, support};
use kernary_core::DType;

#[test]
fn every_tier_builds_from_layouts_alone() {
    for &tier in Tier::ALL {
        let mut last = (0, 1);
        let report =
            compile(&kernary_cpu::target(), tier, "", |step| last = (step.done, step.total)).unwrap();
        assert!(report.is_success() && report.passed() > 0, "{:#?}", report.failures().collect::<Vec<_>>());
        assert_eq!(last.0, last.1);
    }
}

#[test]
fn filters_match_from_the_start_of_a_word_and_must_match_something() {
    let select = |filter| compile(&kernary_cpu::target(), Tier::Quick, filter, |_| {});
    assert!(select("swiglu f16").unwrap().outcomes().iter().all(|outcome| !outcome.case.contains("bf16")));
    assert!(select("no-such-op").unwrap_err().to_string().contains("no case of the quick tier"));
    assert!(select("pitfall-32-bit-offset").unwrap_err().to_string().contains("the huge tier has some"));
}

#[test]
fn the_cpu_supports_every_op_in_every_dtype() {
    let rows = support(&kernary_cpu::target()).unwrap();
    assert!(rows.iter().all(|row| row.accepted == row.cases && !row.kernels.is_empty()), "{rows:#?}");
    for op in kernary_core::ops::ALL {
        let dtypes: Vec<_> = rows.iter().filter(|row| row.op == op.name()).map(|row| row.dtype).collect();
        assert!(
            dtypes.starts_with(DType::FLOATS) || [DType::FP6, DType::INDICES].contains(&&*dtypes),
            "{op:?}: {dtypes:?}"
        );
    }
}
