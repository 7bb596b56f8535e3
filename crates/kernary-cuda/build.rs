//! Finds the kernel sources, which git without symlinks leaves outside the crate.

fn main() {
    let folder = if std::path::Path::new("kernels").is_dir() { "kernels" } else { "../../kernels/cuda" };
    println!("cargo::rustc-env=KERNELS={folder}");
    println!("cargo::rerun-if-changed={folder}");
}
