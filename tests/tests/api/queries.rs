//! Capability queries, on a device and on targets that are not present.

use kernary::DType::{Bf16, E3m2, F16, F32, I64};
use kernary::backend::Rates;
use kernary::ops::{self, CrossEntropy, Fp6Gemm, Fp6Pack, Gemm, LinearCrossEntropy, RmsNorm};
use kernary::{Error, Evidence, Grade, Target};

use crate::support::{device, layout};

fn fp6_kernel(target: &Target) -> &'static str {
    let packed = Fp6Pack::layout(target, layout(E3m2, &[4096, 4096])).unwrap();
    let row = layout(F16, &[1, 4096]);
    let support = target.query(Fp6Gemm::new(row, packed, layout(F32, &[4096]), row)).unwrap();
    support.kernel().unwrap_or_else(|| panic!("{target:?}: {support}"))
}

#[test]
fn every_named_target_answers_with_no_device() {
    for name in ["cpu", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"] {
        assert!(kernary::target_names().contains(&name));
        let target = kernary::target(name).unwrap();
        for op in ops::ALL {
            assert!(target.kernels().iter().any(|kernel| kernel.op() == *op), "{name} lacks {op:?}");
        }
        // 256 GiB of logits, which a query must not allocate.
        let (logits, labels) = (layout(Bf16, &[1 << 20, 1 << 17]), layout(I64, &[1 << 20]));
        let support = target.query(CrossEntropy::in_place(logits, labels, layout(F32, &[]))).unwrap();
        assert!(
            support.kernel().is_some_and(|kernel| kernel.starts_with("cross_entropy/")),
            "{name}: {support}"
        );
        assert!(matches!(target.query(RmsNorm::new(logits, labels)), Err(Error::Invalid { .. })));
    }
}

#[test]
fn the_choice_depends_on_the_target() {
    let [old, new] = ["sm_75", " SM90 "].map(|name| fp6_kernel(&kernary::target(name).unwrap()));
    assert_ne!(old, new, "tensor cores start at sm_80");
    assert!(kernary::target("sm_9").unwrap_err().to_string().contains("sm_90"));
}

#[test]
fn an_architecture_gets_the_kernels_of_its_family() {
    let kernels =
        |name| Vec::from_iter(kernary::target(name).unwrap().kernels().iter().map(|kernel| kernel.name()));
    let families: [(&str, &[&str]); 7] = [
        ("sm_80", &["sm_86", "sm_87", "SM88"]),
        ("sm_90", &["sm_90a"]),
        ("sm_100", &["sm_103", "sm_110"]),
        ("sm_120", &["sm_120f", "sm_121"]),
        ("gfx1100", &["gfx1101", "gfx1103", "gfx1150", " GFX1151 "]),
        ("gfx1201", &["gfx1200"]),
        ("gfx1030", &["gfx906", "gfx908", "gfx90c", "gfx1010", "gfx1036", "gfx1250"]),
    ];
    for (known, relatives) in families {
        relatives.iter().for_each(|name| assert_eq!(kernels(name), kernels(known), "{name}"));
    }
    assert!(kernels("gfx1151").contains(&"gemm/matrix") && !kernels("gfx1030").contains(&"gemm/matrix"));
    assert_eq!(kernary::target(" sm86").unwrap().name(), "sm_86");
    for name in
        ["sm_70", "sm_99", "sm_900", "sm_", "gfx", "gfx803", "gfx94", "gfx942:xnack-", "gfx9é", "cpu0", ""]
    {
        assert!(matches!(kernary::target(name), Err(Error::Invalid { .. })), "{name}");
    }
}

#[test]
fn a_query_agrees_with_a_run() {
    let dev = device();
    let (x, mut y) = (dev.blank(F16, &[8, 8]), dev.blank(F16, &[8, 8]));
    let support = dev.query(RmsNorm::new(x.layout(), y.layout())).unwrap();
    assert_eq!(support.kernel(), Some(dev.plan(RmsNorm::new(&x, &mut y)).unwrap().kernel()));

    let columns = x.view().transpose(0, 1).unwrap();
    let support = dev.query(RmsNorm::new(columns.layout(), y.layout())).unwrap();
    let outcome = dev.run(RmsNorm::new(columns, &mut y));
    // Gaudi's compiler takes any strides.
    assert_eq!(support.kernel().is_some(), dev.name().starts_with("hpu"));
    if support.kernel().is_some() {
        return outcome.unwrap();
    }
    let reasons: Vec<_> = support.refusals().iter().map(|refusal| refusal.reason()).collect();
    assert!(!reasons.is_empty());
    dev.rejects(outcome, &reasons);
}

#[test]
fn best_open_and_probe_share_their_devices() {
    let dev = device();
    assert_eq!(kernary::open(&dev.name().to_uppercase()).unwrap(), *dev);
    let probes = kernary::probe();
    assert!(probes.iter().any(|probe| probe.devices.contains(&dev)));
    assert!(probes.iter().all(|probe| !probe.devices.is_empty() || !probe.errors.is_empty()));
}

#[test]
fn a_grade_comes_with_what_would_get_a_better_one() {
    let product = |target: &str, k: usize| {
        let [a, b, c] = [[512, k], [k, 4096], [512, 4096]].map(|shape| layout(Bf16, &shape));
        let support = kernary::target(target).unwrap().query(Gemm::new(a, b, c)).unwrap();
        (support.grade().unwrap(), support.advice().join("; "))
    };
    assert_eq!(product("sm_86", 4096), (Grade::Tuned, String::new()));
    for (target, k, grade, advice) in [
        ("sm_86", 4095, Grade::Portable, "aligned to 16 bytes"),
        ("sm_75", 4096, Grade::LastResort, "gemm/cublaslt needs sm_80 or later for bf16"),
        ("webgpu", 4096, Grade::LastResort, "uses no tensor or matrix cores"),
    ] {
        let found = product(target, k);
        assert!(found.0 == grade && found.1.contains(advice), "{target}: {found:?}");
    }
}

#[test]
fn a_program_has_the_grade_of_its_heavy_steps() {
    let (x, weight, labels) = (layout(Bf16, &[512, 1024]), layout(Bf16, &[32000, 1024]), layout(I64, &[512]));
    let grade = |target: &str| {
        let loss = LinearCrossEntropy::new(x, weight, labels, layout(F32, &[])).dx(x);
        kernary::target(target).unwrap().query(loss).unwrap().grade().unwrap()
    };
    assert_eq!(["sm_90", "sm_80", "sm_75"].map(grade), [Grade::Tuned, Grade::Portable, Grade::LastResort]);
}

#[test]
fn evidence_is_that_of_the_architecture() {
    let rows = layout(F32, &[8, 8]);
    let evidence = |name| kernary::target(name).unwrap().query(RmsNorm::new(rows, rows)).unwrap().evidence();
    assert_eq!(["sm_90", "sm_90/114"].map(evidence), [Evidence::Hardware; 2]);
    assert_eq!(["gfx942", "gaudi3", "webgpu"].map(evidence), [Evidence::StandIn; 3]);
    assert_eq!(["sm_86", "gfx1151"].map(evidence), [Evidence::Compiled; 2]);
}

#[test]
fn native_mxfp6_is_for_calls_that_may_round_and_has_not_run_on_hardware() {
    for (name, kernel, evidence) in [
        ("sm_120", "fp6_gemm/scaled_mma", Evidence::Compiled),
        ("gfx950", "fp6_gemm/scaled_mfma", Evidence::StandIn),
    ] {
        let (target, rows) = (kernary::target(name).unwrap(), layout(Bf16, &[512, 512]));
        let weight =
            ops::Fp6Pack::block_scaled_layout(&target, layout(kernary::DType::E2m3, &[512, 512])).unwrap();
        let query = |may_round| {
            target.query(ops::Fp6Gemm::block_scaled(rows, weight, rows).round_activations(may_round)).unwrap()
        };
        let support = query(true);
        assert_eq!(
            (support.kernel(), support.grade(), support.evidence()),
            (Some(kernel), Some(Grade::Portable), evidence)
        );
        assert!(target.policy().checks_on_first_use(evidence) && !query(false).accepted().contains(&kernel));
    }
}

#[test]
fn an_estimate_is_the_longer_of_moving_and_multiplying() {
    let mut profile = kernary::backend::Profile::default();
    profile.rates = Some(Rates::new(1e12, [1e13, 1e14], 1e6));
    let (plain, rated) =
        (kernary::target("sm_90").unwrap(), kernary::target("sm_90").unwrap().with_profile(profile));
    let (rows, square, table) =
        (layout(F16, &[1000, 1000]), layout(F32, &[1000, 1000]), layout(F16, &[1 << 20, 1000]));
    let microseconds =
        |call: kernary::Call<'_>| rated.query(call).unwrap().estimate().unwrap().as_secs_f64() * 1e6;
    for (found, expected) in [
        (microseconds(RmsNorm::new(rows, rows).into()), 1.0 + 4.0),
        (microseconds(Gemm::new(rows, rows, rows).into()), 1.0 + 20.0),
        (microseconds(Gemm::new(square, square, square).into()), 1.0 + 200.0),
        (microseconds(ops::Embedding::new(table, layout(I64, &[1000]), rows).into()), 1.0 + 4.008),
    ] {
        assert!((found - expected).abs() < 0.002, "{found} against {expected}");
    }
    assert_eq!(plain.query(RmsNorm::new(rows, rows)).unwrap().estimate(), None);
    assert_eq!(
        rated.query(kernary::Call::from(Gemm::new(rows, rows, rows)).using("gemm/tiled")).unwrap().estimate(),
        None
    );
}
