//! Embeds each WGSL file as a static with what its header declares, so that a bad import does not compile.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The items of the header's lines that start with `label`.
fn declared<'a>(text: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| line.strip_prefix(label)).flat_map(|items| items.split(", "))
}

/// `team/stripes` as `team::STRIPES`.
fn path_of(import: &str) -> String {
    match import.rsplit_once('/') {
        Some((folder, file)) => format!("{folder}::{}", file.to_uppercase()),
        None => import.to_uppercase(),
    }
}

fn embed(folder: &Path, prefix: &str) -> io::Result<String> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut code = String::new();
    for path in paths {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            code += &format!("pub mod {stem} {{\n{}}}\n", embed(&path, &format!("{stem}/"))?);
        } else if path.extension().is_some_and(|extension| extension == "wgsl") {
            let text = fs::read_to_string(&path)?;
            let imports =
                declared(&text, "// Imports: ").map(|name| format!("&crate::wgsl::{},", path_of(name)));
            let (imports, host) = (String::from_iter(imports), Vec::from_iter(declared(&text, "// Host: ")));
            code += &format!(
                "pub static {}: crate::shader::File = crate::shader::File {{
                    name: \"{prefix}{stem}.wgsl\", text: {text:?}, imports: &[{imports}], host: &{host:?},
                }};\n",
                path_of(&stem)
            );
        }
    }
    Ok(code)
}

fn main() -> io::Result<()> {
    // Git without symlinks leaves the sources outside the crate.
    let kernels = if Path::new("kernels").is_dir() { "kernels" } else { "../../kernels/wgsl" };
    println!("cargo::rustc-env=KERNELS={kernels}");
    println!("cargo::rerun-if-changed={kernels}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("wgsl.rs"), embed(Path::new(kernels), "")?)
}
