//! What can be checked of ROCm with no card, apart from conformance on the stand-in.

use std::env;
use std::process::Command;

use anyhow::ensure;
use stand_in_setup::hip;

use crate::checklist::Checklist;
use crate::process::{Run, command, root};
use crate::program::{Backend, Program};
use crate::{ignored, stand_ins};

const LIBRARIES: &str = "KERNARY_LIBRARY_PATH";
const HEADERS: &str = "KERNARY_TEST_HEADERS";

/// Without a card, the real runtime must be found and say what is wrong, and its compiler must still work.
pub fn check_runtime(list: &mut Checklist, program: &Program, rocm: &Backend) {
    let advice = "add the lib folder of ROCm 6's HIP to KERNARY_LIBRARY_PATH";
    let runtime = find(LIBRARIES, &["libamdhip64.so.6", "libhiprtc.so.6"], advice);
    let (program, has_card) = (program.clone(), !rocm.devices.is_empty());
    list.optional("the real HIP runtime finds a card or explains, and compiles", runtime, move || {
        let listing = program.command().arg("devices").read()?;
        let is_explained = has_card || listing.contains("finds no device. It needs an AMD GPU");
        ensure!(is_explained, "`kernary devices` says:\n{listing}");
        program.command().args(["compile", "--target", "gfx942", "swiglu", "bf16"]).run()?;
        ignored::run(&mut ignored::in_tests("rocm_runtime", ""))
    });
}

pub fn check_on_stand_in(list: &mut Checklist, is_full: bool) {
    let tools = stand_ins::find_tools("rocm");
    list.optional("the stand-in for HIP is strict", tools, || {
        ignored::run(&mut ignored::in_library("hip-stand-in", "")?)
    });
    let mut check = |name, tests, filter| {
        list.optional(name, tools, move || ignored::run(&mut ignored::in_tests(tests, filter)))
    };
    check("ROCm's life cycle and failures, on the stand-in", "rocm_device", "");
    check("ROCm's matrix kernels are exact on the stand-in", "matrix_cores", "");
    check("flawed kernels fail on the stand-in for HIP", "conformance", "a_reduction_");
    check("gfx950's MXFP6 product conforms on the stand-in", "conformance", "the_scaled_instruction");
    check("sm_120's MXFP6 product conforms under emulation", "scaled_mma", "");
    if is_full {
        check("ROCm's products on every other target", "conformance", "products_on_the_other_targets");
    }
}

pub fn check_code_objects(list: &mut Checklist, is_full: bool) {
    let advice = "add the lib folder of a prefix with hipRTC 6 and LLVM 22 to KERNARY_LIBRARY_PATH";
    let tools = find(LIBRARIES, &["libhiprtc.so.6", "../bin/clang-22", "../bin/llvm-objdump"], advice);
    let mut check =
        |name: &str, mut tests: Command| list.optional(name, tools, move || ignored::run(&mut tests));
    let tests = |filter| ignored::in_tests("code_objects", filter);
    check("flaws planted in ROCm's code objects are found", tests("planted"));
    if is_full {
        return check("ROCm's code objects are sound, for every variant", tests("every_variant"));
    }
    for target in hip::TARGETS {
        let mut covering = tests("a_covering_set");
        covering.env("KERNARY_TEST_TARGET", target);
        check(&format!("ROCm's code objects are sound, for a covering set on {target}"), covering);
    }
}

/// For a card's report, since rocBLAS's headers come only with the card's software.
pub fn check_rocblas_declarations(list: &mut Checklist) {
    let name = "rocBLAS's declarations match AMD's headers";
    match find(HEADERS, &["rocblas/rocblas.h"], "they come only with ROCm; list them in KERNARY_TEST_HEADERS")
    {
        Ok(()) => {
            list.check(name, || ignored::run(&mut ignored::in_library("kernary-rocm", "headers::rocblas")?))
        }
        Err(reason) => list.no_hardware(name, reason),
    }
}

pub fn check_declarations(list: &mut Checklist, is_full: bool) {
    let advice = "list the include folders of ROCm 6.2's HIP and comgr in KERNARY_TEST_HEADERS";
    let tools =
        find(HEADERS, &["hip/hip_deprecated.h", "hip/hiprtc.h"], advice).and(stand_ins::find_tools("rocm"));
    let with_comgr = tools.and(find(HEADERS, &["amd_comgr/amd_comgr.h"], advice));
    list.optional("HIP's declarations match AMD's headers", with_comgr, || {
        ignored::run(&mut ignored::in_library("kernary-rocm", "headers:: --skip rocblas")?)
    });
    if is_full {
        list.optional("the adapter for hip-rs runs on the stand-in", tools, || {
            let stand_in = hip::stand_in(hip::TARGETS[0], false).folder()?;
            command(root().join("adapters/kernary-hip-rs/check"), "").arg(stand_in).run()
        });
    }
}

/// Whether one of the folders in `variable` has all of `files`.
fn find<'a>(variable: &str, files: &[&str], advice: &'a str) -> Result<(), &'a str> {
    let folders = env::var_os(variable).unwrap_or_default();
    let found = env::split_paths(&folders).any(|folder| files.iter().all(|file| folder.join(file).is_file()));
    found.then_some(()).ok_or(advice)
}
