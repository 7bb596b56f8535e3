//! sm_120's FP6 product with no card. Its source and launches run on the stand-in for HIP, in waves of 32, with
//! `instruction.h` in place of its one line of PTX.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use kernary_conformance::{Tier, Verdict, first_use};
use kernary_core::ops::{Fp6Gemm, Fp6Pack};
use kernary_core::{Call, DType, Device, Layout};
use stand_in_setup::hip;

const KERNEL: &str = "fp6_gemm/scaled_mma";
/// A script of `sed`'s that turns the `asm` statement into a call with the same operands.
const EMULATION: &str = concat!(
    "/^#line 1 \"fp6_scaled.h\"/r ",
    env!("CARGO_MANIFEST_DIR"),
    "/tests/scaled_mma/instruction.h\n",
    r#"/^#define MMA_SCALED/,/^$/ { s/asm(/emulate(/; s/^ *: /, /; s/"+f"//g; s/"r"//g; }"#,
);

fn with_flaw(flaw: &str, test: impl FnOnce(&Device)) {
    hip::stand_in_with_flaw("gfx1100", &format!("{EMULATION}\n{flaw}"))
        .run(|| test(&kernary_rocm::open_with_guest(0, |gpu| kernary_cuda::scaled_mma(gpu, None)).unwrap()));
}

#[test]
#[ignore = "needs g++"]
fn it_conforms_with_the_instruction_emulated() {
    with_flaw("", |device| {
        let report =
            kernary_conformance::run(device, Tier::Full, "fp6_gemm whole-instructions", |_| {}).unwrap();
        assert!(report.is_success(), "{:#?}", report.failures().collect::<Vec<_>>());
        let passed =
            report.outcomes().iter().filter(|it| it.kernel == Some(KERNEL) && it.verdict == Verdict::Passed);
        assert!(passed.count() >= 10, "{report}");
    });
}

#[test]
#[ignore = "needs g++"]
fn the_check_on_first_use_finds_operands_in_the_wrong_places() {
    for flaw in [
        "",
        "s|quads\\[i / 2 \\* 2 + 1\\], i % 2|quads[i / 2 * 2 + 1], i / 2|",
        "s|lane % 2 \\* 8|lane / 2 % 2 * 8|",
        "s|x_scales\\[own_token(batch)|x_scales[own_token(batch) / 2 * 2|",
    ] {
        with_flaw(flaw, |device| {
            let [x, y] = [4096, 1024].map(|width| Layout::new(DType::Bf16, &[512, width]).unwrap());
            let codes = Layout::new(DType::E2m3, &[1024, 4096]).unwrap();
            let weight = Fp6Pack::block_scaled_layout(device.target(), codes).unwrap();
            let call = Call::from(Fp6Gemm::block_scaled(x, weight, y).round_activations(true));
            let found = first_use::examine(device, call.problem(), KERNEL).unwrap();
            let is_wrong = found.as_ref().map(|found| found.contains("elements are wrong"));
            assert_eq!(is_wrong, (!flaw.is_empty()).then_some(true), "{flaw}: {found:?}");
        });
    }
}
