//! Finds the kernel sources, which git without symlinks leaves outside the crate.

fn main() {
    let linked = std::path::Path::new("kernels").is_dir();
    println!("cargo::rustc-env=KERNELS={}", if linked { "kernels" } else { "../../kernels/wgsl" });
    println!("cargo::rerun-if-changed=build.rs");
}
