//! The conformance suite and the recorded answers, on the stand-in for HIP and through the production loader.
//!
//! The tests in `tiers` take minutes. CI runs the same cases through the `kernary` program instead.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use kernary_conformance::{Outcome, Report, Tier, Verdict};
use stand_in_setup::StandIn;
use stand_in_setup::hip::{self, TARGETS};

/// Keeps compiled kernels from one run to the next.
fn cached(target: &str, rocblas: bool) -> StandIn {
    hip::stand_in(target, rocblas).with("KERNARY_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"))
}

fn run(filter: &str) -> Report {
    kernary_conformance::run(&kernary_rocm::open(1).unwrap(), Tier::Quick, filter, |_| {}).unwrap()
}

/// Also checks that the backend, whose device has been dropped, misused nothing and left nothing behind.
fn assert_passes(report: &Report) {
    report.failures().for_each(|failure| println!("{failure}"));
    println!("{report}");
    assert!(report.is_success() && report.passed() > 0);
    assert_eq!(hip::refusals(), 0);
    for kind in ["allocations", "events", "graphs", "programs"] {
        assert_eq!(hip::live(kind), 0, "{kind}");
    }
}

/// A stand-in whose compiler first puts each source through a script of `sed`'s.
fn edited(target: &str, script: &str, folder: &Path) -> StandIn {
    let compiler = folder.join("edit-and-compile");
    std::fs::write(&compiler, format!("#!/bin/sh\nsed '{script}' | g++ \"$@\"\n")).unwrap();
    std::fs::set_permissions(&compiler, PermissionsExt::from_mode(0o755)).unwrap();
    hip::stand_in(target, false).with("HIP_STAND_IN_CXX", compiler)
}

mod broken_kernels {
    use super::*;

    /// One case whose rows span several waves.
    const CASE: &str = "softmax x=f32[3,4099]";

    fn assert_wrong_answer(report: &Report) {
        let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
        println!("{failures:#?}");
        assert!(!failures.is_empty() && failures.iter().all(|failure| failure.contains("but must be")));
    }

    #[test]
    #[ignore = "needs g++"]
    fn a_reduction_that_assumes_32_lanes_fails_only_at_wave_64() {
        let (script, folder) = ("s/step < WAVE;/step < 32;/", tempfile::tempdir().unwrap());
        edited("gfx942", script, folder.path()).run(|| assert_wrong_answer(&run(CASE)));
        edited("gfx1100", script, folder.path()).run(|| assert_passes(&run(CASE)));
    }

    #[test]
    #[ignore = "needs g++"]
    fn a_reduction_without_its_barrier_fails() {
        let folder = tempfile::tempdir().unwrap();
        for target in TARGETS {
            edited(target, "s/__syncthreads();/;/", folder.path()).run(|| assert_wrong_answer(&run(CASE)));
        }
    }
}

mod tiers {
    use super::*;

    fn quick_tier_and_answers(target: &str) {
        cached(target, true).run(|| assert_passes(&run("")));
        for rocblas in [true, false] {
            cached(target, rocblas).run(|| {
                let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/answers.safetensors");
                let report =
                    kernary_conformance::replay(&kernary_rocm::open(0).unwrap(), &file, None, |_| {});
                assert_passes(report.as_ref().unwrap());
                assert_eq!(report.unwrap().passed(), 41);
            });
        }
        // Apart from the products themselves, only this op can tell whether rocBLAS is there.
        cached(target, false).run(|| assert_passes(&run("linear_cross_entropy")));
        products(target);
    }

    fn products(target: &str) {
        for rocblas in [true, false] {
            cached(target, rocblas).with("ROCBLAS_USE_HIPBLASLT", "0").run(|| {
                assert_passes(&run("gemm"));
                assert_eq!(hip::calls("rocblas_gemm_ex") > 0, rocblas);
            });
        }
    }

    #[test]
    #[ignore = "needs g++, and takes minutes"]
    fn at_wave_64() {
        quick_tier_and_answers("gfx942");
    }

    #[test]
    #[ignore = "needs g++, and takes minutes"]
    fn at_wave_32() {
        quick_tier_and_answers("gfx1100");
    }

    #[test]
    #[ignore = "needs g++, and takes minutes"]
    fn products_on_the_other_targets() {
        ["gfx90a", "gfx950", "gfx1201"].into_iter().for_each(products);
    }

    /// rocBLAS would end the process on a target that it has no kernels for.
    #[test]
    #[ignore = "needs g++"]
    fn products_on_the_other_targets_if_unlisted_do_without_rocblas() {
        for (target, rocblas) in [("gfx908", true), ("gfx1030", false)] {
            cached(target, rocblas).run(|| {
                assert_passes(&run("gemm"));
                assert_eq!(hip::calls("rocblas_gemm_ex"), 0);
            });
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn the_scaled_instruction_of_gfx950_conforms() {
    cached("gfx950", false).run(|| {
        let device = kernary_rocm::open(0).unwrap();
        let report =
            kernary_conformance::run(&device, Tier::Full, "fp6_gemm whole-instructions", |_| {}).unwrap();
        let is_scaled =
            |it: &&Outcome| it.kernel == Some("fp6_gemm/scaled_mfma") && it.verdict == Verdict::Passed;
        assert!(report.outcomes().iter().filter(is_scaled).count() >= 10, "{report}");
        drop(device);
        assert_passes(&report);
    });
}
