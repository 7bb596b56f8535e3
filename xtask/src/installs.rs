//! Outside the checkout, a crate runs the README's snippet and the program is installed.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::builds::Workspace;
use crate::checklist::Checklist;
use crate::examples;
use crate::process::{Run, command, root};

pub fn check(list: &mut Checklist) {
    let tar = command("tar", "--version").works().then_some(()).ok_or("install tar");
    list.optional("the README's snippet runs from packaged crates", tar, from_packages);
    list.optional("the program installs from packaged crates", tar, program_from_packages);
    let git = command("git", "rev-parse HEAD").works().then_some(()).ok_or("it needs git and a git checkout");
    list.optional("the README's snippet runs from a git URL, at the last commit", git, from_git);
    list.optional("the program installs from a git URL, at the last commit", git, program_from_git);
}

/// Packages every published crate and unpacks it in `folder`. Returns TOML that puts those in the registry's place.
fn unpack(workspace: &Workspace, folder: &Path) -> Result<String> {
    let selection = workspace.published().flat_map(|package| ["--package", &package.name]);
    workspace.side_cargo("package --no-verify --allow-dirty").args(selection).run()?;

    let mut patches = String::from("[patch.crates-io]\n");
    for package in workspace.published() {
        let stem = format!("{}-{}", package.name, package.version);
        let archive = workspace.side_target().join(format!("package/{stem}.crate"));
        command("tar", "-xzf").arg(archive).current_dir(folder).run()?;
        for file in ["README.md", "LICENSE-APACHE", "LICENSE-MIT"] {
            ensure!(folder.join(&stem).join(file).is_file(), "the package {stem} has no {file}");
        }
        if package.library().is_some() {
            // A JSON string is a TOML string too.
            let path = serde_json::to_string(&folder.join(stem))?;
            writeln!(patches, "{} = {{ path = {path} }}", package.name)?;
        }
    }
    Ok(patches)
}

fn from_packages() -> Result<()> {
    let (workspace, unpacked) = (Workspace::read()?, tempfile::tempdir()?);
    let patches = unpack(&workspace, unpacked.path())?;
    run_snippet(&workspace, &format!("kernary = \"{}\"\n\n{patches}", workspace.library()?.version))
}

fn program_from_packages() -> Result<()> {
    let (workspace, unpacked) = (Workspace::read()?, tempfile::tempdir()?);
    let patches = unpack(&workspace, unpacked.path())?;
    let package = unpacked.path().join(format!("kernary-cli-{}", workspace.library()?.version));
    fs::create_dir(package.join(".cargo"))?;
    fs::write(package.join(".cargo/config.toml"), patches)?;
    // The package's own lock file pins kernary's crates to a registry, which does not have them yet.
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    workspace.side_cargo("update --workspace --quiet").current_dir(&package).run()?;
    install_program(workspace.side_cargo("install --path .").current_dir(&package))
}

fn program_from_git() -> Result<()> {
    let (url, commit) = last_commit()?;
    // The repository's profile would optimize naga, which the other builds here have without that.
    let mut install = Workspace::read()?.side_cargo("install --config profile.dev.package.naga.opt-level=0");
    install_program(install.args(["--git", &url, "--rev", &commit, "kernary-cli"]))
}

fn install_program(install: &mut Command) -> Result<()> {
    let prefix = tempfile::tempdir()?;
    install.args(["--debug", "--locked", "--root"]).arg(prefix.path()).run()?;
    ["--version", "devices", "policy --target sm_90", "test --device cpu swiglu bf16"]
        .into_iter()
        .try_for_each(|args| {
            command(prefix.path().join("bin/kernary"), args).current_dir(prefix.path()).run()
        })
}

fn from_git() -> Result<()> {
    let (url, commit) = last_commit()?;
    let url = serde_json::to_string(&url)?;
    run_snippet(&Workspace::read()?, &format!("kernary = {{ git = {url}, rev = \"{commit}\" }}\n"))
}

/// The checkout's URL, and the commit that it is at.
pub fn last_commit() -> Result<(String, String)> {
    let commit = command("git", "rev-parse HEAD").read()?;
    let path = root().to_string_lossy().replace('\\', "/").replace('%', "%25").replace('#', "%23");
    Ok((format!("file:///{}", path.trim_start_matches('/')), commit.trim().into()))
}

pub fn readme() -> Result<String> {
    fs::read_to_string(root().join("README.md")).context("cannot read README.md")
}

fn run_snippet(workspace: &Workspace, dependency: &str) -> Result<()> {
    let main = program_in(&readme()?).context("README.md has no block of Rust")?;
    let folder = tempfile::tempdir()?;
    let manifest = "[package]\nname = \"snippet\"\nedition = \"2024\"\n\n[workspace]\n\n[dependencies]\n";
    fs::write(folder.path().join("Cargo.toml"), format!("{manifest}{dependency}"))?;
    // The workspace's versions of other crates are already downloaded and built.
    fs::copy(root().join("Cargo.lock"), folder.path().join("Cargo.lock"))?;
    fs::create_dir(folder.path().join("src"))?;
    fs::write(folder.path().join("src/main.rs"), main)?;
    workspace.side_cargo("run").current_dir(folder.path()).run()
}

/// The first block of Rust in `markdown`, within a `main` if it has none.
fn program_in(markdown: &str) -> Option<String> {
    let code = examples::first(markdown, "rust")?;
    if code.contains("fn main(") {
        return Some(code);
    }
    Some(format!("fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{code}Ok(())\n}}"))
}

#[cfg(test)]
mod tests {
    use super::program_in;

    #[test]
    fn the_first_block_of_rust_becomes_a_program() {
        let page = "```sh\nls\n```\n```rust\r\nfn main() {}\r\n```\n```rust\nlater\n```\n";
        assert_eq!(program_in(page).unwrap(), "fn main() {}\n");
        assert!(program_in("```rust\nlet a = 1;\n```").unwrap().contains("{\nlet a = 1;\nOk(())"));
        assert_eq!(program_in("```sh\nls\n```"), None);
    }
}
