//! The check on first use, on stand-ins with planted faults.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::fs;
use std::sync::Mutex;

use kernary::ops::{CopyInto, Fp6Gemm, Fp6Pack, Gemm, RmsNorm};
use kernary::optim::{AdamW, AdamWConfig};
use kernary::policy::{self, Overrides};
use kernary::{Call, DType, Device, Error, Layout, Result, Tensor};
use stand_in_setup::{hip, synapse};

const WRONG_LAYOUT: &str = "s/<__Layout::mfma, ELEMENT/<__Layout::wmma12, ELEMENT/";
/// Leaves out what keeps gfx90a's matrix cores from flushing subnormals.
const FLUSHED_SUBNORMALS: &str = "s/FAMILY == CDNA2 && IS_F16/false/";
const FAILED_COMPILE: &str = "s/^#line 1 \"matrix_core.h\"/#error planted/";

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        WARNINGS.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn open(overrides: &Overrides) -> Device {
    log::set_logger(&Warnings).ok();
    log::set_max_level(log::LevelFilter::Warn);
    policy::open_with("rocm", overrides).unwrap()
}

fn filled(device: &Device, dtype: DType, shape: [usize; 2], value: impl Fn(usize) -> f32) -> Tensor {
    let values = device.upload(&Vec::from_iter((0..shape[0] * shape[1]).map(value)), &shape).unwrap();
    let mut tensor = device.zeros(Layout::new(dtype, &shape).unwrap()).unwrap();
    device.run(Call::from(CopyInto::new(&values, &mut tensor)).using("copy/strided")).unwrap();
    tensor
}

fn product(rows: usize) -> Gemm<'static> {
    let [a, b, c] = [(DType::F16, [rows, 32]), (DType::F16, [32, 32]), (DType::F32, [rows, 32])]
        .map(|(dtype, shape)| Layout::new(dtype, &shape).unwrap());
    Gemm::new(a, b, c)
}

/// The kernel that ran, and whether it multiplied small numbers by the identity.
fn multiply(device: &Device, rows: usize) -> Result<(&'static str, bool)> {
    let small = |at: usize| (at % 251) as f32 * 2f32.powi(-24);
    let a = filled(device, DType::F16, [rows, 32], small);
    let identity = filled(device, DType::F16, [32, 32], |at| f32::from(at % 33 == 0));
    let mut c = device.zeros(Layout::new(DType::F32, &[rows, 32])?)?;
    let kernel = device.plan(Gemm::new(&a, &identity, &mut c))?.kernel();
    device.run(Gemm::new(&a, &identity, &mut c))?;
    Ok((kernel, device.download::<f32>(&c)?.into_iter().eq((0..rows * 32).map(small))))
}

#[test]
fn a_wrong_kernel_steps_aside_with_one_warning() {
    for (target, flaw, cause) in [
        ("gfx942", WRONG_LAYOUT, "elements are wrong"),
        ("gfx90a", FLUSHED_SUBNORMALS, "elements are wrong"),
        ("gfx942", FAILED_COMPILE, "failed to compile"),
    ] {
        hip::stand_in_with_flaw(target, flaw).run(|| {
            let unchecked = open(&Overrides::new().set("rocm", "first_use_check", "never"));
            assert!(!multiply(&unchecked, 32).is_ok_and(|(_, is_right)| is_right), "the fault must show");

            let device = open(&Overrides::new());
            assert_eq!([32, 48].map(|rows| multiply(&device, rows).unwrap()), [("gemm/tiled", true); 2]);
            let warnings = WARNINGS.lock().unwrap().clone();
            assert!(
                warnings.len() == 1 && warnings[0].contains("gemm/matrix") && warnings[0].contains(cause),
                "{warnings:?}"
            );
            let support = device.query(product(64)).unwrap();
            assert_eq!(support.kernel(), Some("gemm/tiled"));
            assert!(support.advice().iter().any(|line| line.contains("steps aside")), "{support:#}");
        });
    }
}

#[test]
fn native_mxfp6_steps_aside_if_the_card_lays_operands_out_otherwise() {
    // The shape of the last is one that does not shrink, so a written case is checked in its place.
    for (flaw, [m, n, k]) in [
        ("", [512, 1024, 4096]),
        ("s|i / 2 \\* 64 + lane / 16 \\* 16|i / 2 * 16 + lane / 16 * 32|", [512, 1024, 4096]),
        ("s|scale_word(row)\\] >> 8 \\* run|scale_word(row)]|", [512, 1024, 4096]),
        ("s|x_scales\\[own_token(batch)|x_scales[own_token(batch) / 2 * 2|", [512, 1024, 4096]),
        ("s|MANTISSA_BITS == 3 ? 2 : 3|2|", [4096; 3]),
    ] {
        hip::stand_in_with_flaw("gfx950", flaw).run(|| {
            let device = open(&Overrides::new());
            let [x, y] = [k, n].map(|width| Layout::new(DType::Bf16, &[m, width]).unwrap());
            let codes = Layout::new(DType::E3m2, &[n, k]).unwrap();
            let weight = Fp6Pack::block_scaled_layout(device.target(), codes).unwrap();
            let product = || Fp6Gemm::block_scaled(x, weight, y).round_activations(true);
            device.target().compile(product()).unwrap();
            let (support, warnings) = (device.query(product()).unwrap(), WARNINGS.lock().unwrap().join("\n"));
            assert_eq!(
                support.kernel() == Some("fp6_gemm/scaled_mfma"),
                flaw.is_empty(),
                "{flaw}: {support:#}"
            );
            assert_eq!(warnings.contains("elements are wrong"), !flaw.is_empty(), "{flaw}: {warnings}");
        });
    }
}

#[test]
fn a_verdict_is_kept_on_disk_for_the_same_flags_alone() {
    hip::stand_in_with_flaw("gfx942", WRONG_LAYOUT).run(|| {
        multiply(&open(&Overrides::new()), 32).unwrap();
        let (again, launches) = (open(&Overrides::new()), hip::calls("hipModuleLaunchKernel"));
        assert_eq!(again.query(product(32)).unwrap().kernel(), Some("gemm/tiled"));
        again.target().compile(product(32)).unwrap();
        assert_eq!(hip::calls("hipModuleLaunchKernel"), launches);

        let other = open(&Overrides::new().set("rocm", "compiler_flags", ["-O1"]));
        assert_eq!(other.query(product(32)).unwrap().kernel(), Some("gemm/matrix"));
    });
}

#[test]
fn a_lack_of_memory_is_no_verdict() {
    hip::stand_in("gfx942", false).with("HIP_STAND_IN_MEMORY_MIB", "1").run(|| {
        let device = open(&Overrides::new());
        let bytes = Layout::new(DType::U8, &[1 << 12]).unwrap();
        let hoard = Vec::from_iter(std::iter::from_fn(|| device.zeros(bytes).ok()));
        assert!(matches!(device.target().compile(product(32)), Err(Error::OutOfMemory { .. })));
        drop(hoard);
        device.synchronize().unwrap();
        assert_eq!(multiply(&device, 32).unwrap(), ("gemm/matrix", true));
        assert!(WARNINGS.lock().unwrap().is_empty());
    });
}

#[test]
fn a_kernel_that_the_driver_fails_steps_aside_unless_memory_ran_out() {
    const OUT_OF_MEMORY: i32 = 2;
    const INVALID_IMAGE: i32 = 200;
    hip::stand_in("gfx942", false).run(|| {
        let device = open(&Overrides::new());
        hip::fail("hipModuleLaunchKernel", 1, OUT_OF_MEMORY);
        let error = device.target().compile(product(32)).unwrap_err();
        assert!(matches!(error, Error::Driver { lacks_memory: true, .. }), "{error}");
        assert_eq!(multiply(&device, 32).unwrap(), ("gemm/matrix", true));
    });
    hip::stand_in("gfx942", false).run(|| {
        let device = open(&Overrides::new());
        hip::fail("hipModuleLoadData", 1, INVALID_IMAGE);
        device.target().compile(product(32)).unwrap();
        assert_eq!(multiply(&device, 32).unwrap(), ("gemm/tiled", true));
    });
}

#[test]
fn an_unchecked_kernel_asks_for_a_warm_up_during_a_capture() {
    hip::stand_in("gfx942", false).run(|| {
        let capturing = open(&Overrides::new());
        capturing.target().watch_captures(|| true);
        let error = capturing.target().compile(product(32)).unwrap_err().to_string();
        assert!(error.contains("gemm/matrix has yet to be checked") && error.contains("warm-up"), "{error}");
        open(&Overrides::new()).target().compile(product(32)).unwrap();
        capturing.target().compile(product(32)).unwrap();
    });
}

fn step_with_stochastic_rounding() -> Result<()> {
    let device = kernary::open("hpu")?;
    let layout = Layout::new(DType::Bf16, &[4096])?;
    let (mut params, grads) = ([device.zeros(layout)?], [device.zeros(layout)?]);
    let mut optimizer = AdamW::builder(&[AdamWConfig::default()])
        .pure_bf16(true)
        .stochastic_rounding(7)
        .build(&device, [(&params[0], 0)])?;
    optimizer.step(&mut params, &grads)
}

#[test]
fn with_no_kernel_left_the_call_is_an_error() {
    synapse::stand_in("gaudi2").run(|| step_with_stochastic_rounding().unwrap());
    synapse::stand_in("gaudi2").with("SYNAPSE_STAND_IN_SATURATES", "1").run(|| {
        let error = step_with_stochastic_rounding().unwrap_err();
        let says = error.to_string().contains("adamw/elementary failed its check on first use");
        assert!(says && matches!(error, Error::Unsupported { .. }), "{error}");
    });
}

/// The check's own case must be in the bundle too.
#[test]
#[allow(unsafe_code)]
fn a_bundled_kernel_is_checked_with_no_compiler() {
    let [record, bundle] =
        ["calls", "kernels"].map(|name| format!("{}/first-use-{name}", env!("CARGO_TARGET_TMPDIR")));
    let calls = || {
        let device = kernary::open("rocm").unwrap();
        let [x, weight] = [[4096, 8192], [1024, 8192]].map(|shape| Layout::new(DType::Bf16, &shape).unwrap());
        let packed = Fp6Pack::block_scaled_layout(
            &kernary::target("gfx1100").unwrap(),
            Layout::new(DType::E2m3, weight.shape()).unwrap(),
        );
        let y = Layout::new(DType::Bf16, &[4096, 1024]).unwrap();
        device.target().compile(Fp6Gemm::block_scaled(x, packed.unwrap(), y)).unwrap();
        device.target().compile(RmsNorm::new(x, x)).unwrap();
    };
    hip::stand_in("gfx1100", false).run(|| {
        let lines = "kernary record 1\nfp6_gemm x=bf16[4096,8192] weight=e2m3[1024,8192]:mx\nrms_norm x=bf16[4096,8192]";
        fs::write(&record, lines).unwrap();
        fs::write(&bundle, kernary::bundle::compile(&record, &["gfx1100"], &[]).unwrap()).unwrap();
    });
    hip::stand_in_without_compiler("gfx1100").run(|| {
        // SAFETY: the bundle was just compiled.
        unsafe { kernary::bundle::load(&fs::read(&bundle).unwrap()).unwrap() };
        calls();
        assert!(hip::calls("hipModuleLaunchKernel") > 0 && hip::calls("hiprtcCompileProgram") == 0);
    });
}
