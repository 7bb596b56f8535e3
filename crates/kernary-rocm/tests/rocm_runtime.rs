//! AMD's own runtime and compiler, on a machine with or without a card.

use kernary_core::ops::RmsNorm;
use kernary_core::{DType, Error, Layout};

#[test]
#[ignore = "needs HIP and hipRTC"]
fn the_real_runtime_has_a_device_or_says_that_it_has_none() {
    if let Err(error) = kernary_rocm::device_count() {
        assert!(error.to_string().contains("finds no device"), "{error}");
    }
}

#[test]
#[ignore = "needs HIP and hipRTC"]
fn the_real_compiler_refuses_the_targets_that_would_crash_it() {
    let row = Layout::new(DType::F32, &[1, 8]).unwrap();
    let compiles = |name: &&&str| match kernary_rocm::target(name).unwrap().compile(RmsNorm::new(row, row)) {
        Ok(()) => true,
        Err(Error::Unavailable { reason, .. }) if reason.contains(&format!("does not know {name}")) => false,
        Err(error) => panic!("{error}"),
    };
    let known: Vec<_> = kernary_rocm::TARGETS.iter().filter(compiles).collect();
    assert!(known.contains(&&"gfx90a"), "every release knows gfx90a, but this one knows {known:?}");
}

#[test]
fn a_target_that_does_not_exist_is_an_error() {
    let error = kernary_rocm::target("gfx9999").map(drop).unwrap_err().to_string();
    assert!(error.starts_with("target: `name` is \"gfx9999\", but must be one of AMD's"), "{error}");
}

#[test]
#[ignore = "needs HIP and hipRTC"]
fn a_kernel_that_does_not_compile_comes_with_the_compilers_log() {
    let error = kernary_rocm::compile("gfx90a", "bad.cu", "int x = undeclared;").unwrap_err();
    assert!(matches!(&error, Error::Compile { log, .. } if log.contains("'undeclared'")), "{error}");
}
