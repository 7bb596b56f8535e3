//! `KERNARY_POLICY`, which a process reads once.

use std::process::Command;

use candle_core::{DType, Device, Tensor};

use crate::support::assert_error;

#[test]
fn the_variable_is_obeyed() {
    const IN_CHILD: &str = "KERNARY_TEST_FORBIDS_SOFTMAX";
    if std::env::var_os(IN_CHILD).is_some() {
        let x = Tensor::ones((2, 4), DType::F32, &Device::Cpu).unwrap();
        return assert_error(kernary_candle::softmax(&x), "is forbidden by the policy");
    }
    let folder = tempfile::tempdir().unwrap();
    let policy = folder.path().join("p.toml");
    std::fs::write(&policy, "version = 1\n[cpu]\nforbid = ['softmax/*']").unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args(["--exact", "policy::the_variable_is_obeyed"])
        .env(IN_CHILD, "1")
        .env("KERNARY_POLICY", policy);
    let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(printed.contains("1 passed"), "{printed}");
}
