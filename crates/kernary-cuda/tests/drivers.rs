//! Missing, old and incomplete drivers, played by small libraries that have only a versioned name.
#![cfg(target_os = "linux")]
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

use std::io::Write;
use std::process::Command;

const CHILD: &str = "KERNARY_TEST_CHILD";

/// What `open` says in a fresh process whose only driver is for this version and has one function.
fn open_with_driver(version: Option<i32>) -> String {
    let folder = tempfile::tempdir().unwrap();
    if let Some(version) = version {
        let source = folder.path().join("driver.rs");
        let function = "#[no_mangle] pub extern \"C\" fn cuDriverGetVersion(out: &mut i32) -> i32";
        std::fs::write(&source, format!("{function} {{ *out = {version}; 0 }}")).unwrap();
        let mut rustc = Command::new("rustc");
        rustc.args(["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so.1", "-o"]);
        assert!(rustc.arg(folder.path().join("libcuda.so.1")).arg(source).status().unwrap().success());
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.arg("--nocapture").env(CHILD, "1").env("KERNARY_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn an_unusable_driver_is_an_error_that_says_what_to_install() {
    let error = kernary_cuda::open(0).err().map(|error| error.to_string()).unwrap_or_default();
    if std::env::var_os(CHILD).is_some() {
        return println!("{error}");
    }
    if !error.contains("was not found") {
        return writeln!(std::io::stderr(), "skipped: this machine's own driver hides the fake ones")
            .unwrap();
    }
    for (version, cause) in
        [(None, "was not found"), (Some(11040), "CUDA 11.4, which is too old"), (Some(12000), "lacks cu")]
    {
        let said = open_with_driver(version);
        assert!(said.contains(cause) && said.contains("Install NVIDIA's driver"), "{said}");
    }
}
