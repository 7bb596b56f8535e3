//! Old releases, missing libraries, unknown architectures and no card.

use std::os::unix::fs::symlink;
use std::path::Path;

use kernary_core::ops::{Gemm, RmsNorm};
use kernary_core::{DType, Device, Error, Layout, Result};
use stand_in_setup::{StandIn, hip};

use crate::{cards, square, work};

fn assert_says<T>(outcome: Result<T>, part: &str) {
    let message = outcome.map(drop).unwrap_err().to_string();
    assert!(message.contains(part), "{message}");
}

/// The kernels that take a product of `dtype`, best first.
fn products(device: &Device, dtype: DType) -> Vec<&'static str> {
    let [a, mut c] = [(); 2].map(|()| device.zeros(Layout::new(dtype, &[64, 64]).unwrap()).unwrap());
    device.query(Gemm::new(&a, &a, &mut c)).unwrap().accepted().into()
}

/// Checks that the device opens, says `reason` as its handicap, and refuses a compiled kernel for that reason.
fn assert_cannot_compile(reason: &str) -> Device {
    let device = kernary_rocm::open(0).unwrap();
    let handicap = device.info().handicap.clone().unwrap_or_default();
    assert!(handicap.contains(reason), "{handicap}");
    let (x, mut y) = (device.zeros(square()).unwrap(), device.zeros(square()).unwrap());
    let outcome = device.run(RmsNorm::new(&x, &mut y));
    assert!(matches!(outcome, Err(Error::Unsupported { .. })));
    assert_says(outcome, reason);
    assert_eq!(hip::calls("hiprtcCompileProgram"), 0);
    device
}

/// An installation in `folder` that has only `files`.
fn with_only(files: &[&str], folder: &Path) -> StandIn {
    let library = cards("gfx90a").folder().unwrap().join("libamdhip64.so");
    files.iter().for_each(|file| symlink(&library, folder.join(file)).unwrap());
    cards("gfx90a").with("KERNARY_LIBRARY_PATH", folder)
}

#[test]
#[ignore = "needs g++"]
fn a_runtime_with_no_device_says_so_and_still_compiles() {
    cards("none").run(|| {
        assert_says(kernary_rocm::device_count(), "finds no device");
        assert_says(kernary_rocm::open(0), "finds no device");
        let call = RmsNorm::new(square(), square());
        kernary_rocm::target("gfx942").unwrap().compile(call).unwrap();
    });
}

#[test]
#[ignore = "needs g++"]
fn a_release_out_of_range_says_what_to_install() {
    for (version, verdict) in [("5.1", "too old"), ("8.0", "too new")] {
        cards("gfx90a").with("HIP_STAND_IN_VERSION", version).run(|| {
            assert_says(kernary_rocm::open(0), &format!("is HIP {version}, which is {verdict}"));
            assert_says(kernary_rocm::compiler(), "Install ROCm 5.2 to 7.x");
        });
    }
}

#[test]
#[ignore = "needs g++"]
fn rocm_5_works_from_one_library_without_graphs() {
    let folder = tempfile::tempdir().unwrap();
    with_only(&["libamdhip64.so"], folder.path()).with("HIP_STAND_IN_VERSION", "5.2").run(|| {
        work(&kernary_rocm::open(0).unwrap()).unwrap();
        assert_eq!(["hipStreamBeginCapture", "rocblas_gemm_ex"].map(hip::calls), [0; 2]);
    });
}

#[test]
#[ignore = "needs g++"]
fn without_hiprtc_only_rocblas_is_left() {
    let folder = tempfile::tempdir().unwrap();
    with_only(&["libamdhip64.so", "librocblas.so.5"], folder.path()).run(|| {
        assert_eq!(products(&assert_cannot_compile("hipRTC is unavailable"), DType::F32), ["gemm/rocblas"]);
    });
}

#[test]
#[ignore = "needs g++"]
fn an_architecture_that_the_compiler_does_not_know_is_refused_before_compiling() {
    for (target, version) in [("gfx950", "6.3"), ("gfx9999", "7.0")] {
        cards(target).with("HIP_STAND_IN_VERSION", version).run(|| {
            let device = assert_cannot_compile(&format!("does not know {target}"));
            assert_eq!(products(&device, DType::F32), [""; 0]);
        });
    }
}

#[test]
#[ignore = "needs g++"]
fn products_go_to_the_best_kernel_that_is_safe_on_the_architecture() {
    cards("gfx942,gfx90a,gfx1030").run(|| {
        let [listed, flushing, unlisted] = [0, 1, 2].map(|ordinal| kernary_rocm::open(ordinal).unwrap());
        assert_eq!(products(&listed, DType::F16), ["gemm/rocblas", "gemm/matrix", "gemm/tiled"]);
        assert_eq!(products(&flushing, DType::F16), ["gemm/matrix", "gemm/tiled"]);
        assert_eq!(products(&unlisted, DType::F16), ["gemm/tiled"]);
        work(&unlisted).unwrap();
    });
    hip::stand_in("gfx942", false).run(|| {
        assert_eq!(products(&kernary_rocm::open(0).unwrap(), DType::F16), ["gemm/matrix", "gemm/tiled"]);
    });
}

#[test]
#[ignore = "needs g++"]
fn no_product_goes_to_hipblaslt() {
    let own = || Vec::from(["gemm/matrix", "gemm/tiled"]);
    let all = || [vec!["gemm/rocblas"], own()].concat();
    let check = |expected: [Vec<&str>; 3]| {
        let devices = [0, 1, 2].map(|ordinal| kernary_rocm::open(ordinal).unwrap());
        assert_eq!(devices.each_ref().map(|device| products(device, DType::F16)), expected);
        work(&devices[2]).unwrap();
    };
    let cards = || cards("gfx942,gfx950,gfx1201");
    cards().run(|| check([all(), own(), own()]));
    cards().with("ROCBLAS_USE_HIPBLASLT", "0").run(|| check([all(), all(), all()]));
    cards().with("ROCBLAS_USE_HIPBLASLT", "1").run(|| check([own(), own(), own()]));
}

#[test]
#[ignore = "needs g++"]
fn a_rocblas_without_kernels_for_the_card_is_not_started() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("TensileLibrary_lazy_gfx942.dat"), "").unwrap();
    cards("gfx942,gfx90a").with("ROCBLAS_TENSILE_LIBPATH", folder.path()).run(|| {
        let [known, unknown] = [0, 1].map(|ordinal| kernary_rocm::open(ordinal).unwrap());
        assert_eq!(products(&known, DType::F32), ["gemm/rocblas", "gemm/tiled"]);
        assert_eq!(products(&unknown, DType::F32), ["gemm/tiled"]);
        assert_eq!(hip::calls("rocblas_initialize"), 0);
    });
}

#[test]
#[ignore = "needs g++"]
fn a_rarer_card_gets_rocblas_once_its_kernels_are_found() {
    let check =
        |expected: &[&str]| assert_eq!(products(&kernary_rocm::open(0).unwrap(), DType::F16), expected);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("TensileLibrary_lazy_gfx1151.dat"), "").unwrap();
    cards("gfx1151").run(|| check(&["gemm/matrix", "gemm/tiled"]));
    (cards("gfx1151").with("ROCBLAS_TENSILE_LIBPATH", folder.path()))
        .run(|| check(&["gemm/rocblas", "gemm/matrix", "gemm/tiled"]));
}
