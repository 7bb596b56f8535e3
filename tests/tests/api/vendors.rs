//! Core names no vendor, in its dependencies or its source.

use std::fs;
use std::path::Path;

const VENDORS: &[&str] = &[
    "amd", "cublas", "cuda", "cudarc", "gaudi", "habana", "hccl", "hip", "hiprtc", "hpu", "intel", "nccl",
    "nvidia", "nvrtc", "ptx", "rccl", "rocm", "synapse", "vulkan", "wgpu", "wgsl",
];

/// Adds each mention under `path` to `found`, and returns the number of files read.
fn search(path: &Path, found: &mut Vec<String>) -> usize {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| search(&entry.unwrap().path(), found)).sum();
    }
    for (number, line) in (1..).zip(fs::read_to_string(path).unwrap().to_lowercase().lines()) {
        let words = line.split(|c: char| !c.is_alphabetic()).filter(|word| VENDORS.contains(word));
        found.extend(words.map(|word| format!("{}:{number}: {word}", path.display())));
    }
    1
}

#[test]
fn core_names_no_vendor() {
    let here = std::env::current_dir().unwrap();
    let core = here.ancestors().map(|folder| folder.join("crates/kernary-core")).find(|core| core.is_dir());
    let (core, mut found) = (core.expect("run this test inside the checkout"), Vec::new());
    let files = search(&core.join("Cargo.toml"), &mut found) + search(&core.join("src"), &mut found);
    assert!(files > 1 && found.is_empty(), "{found:#?}");
}
