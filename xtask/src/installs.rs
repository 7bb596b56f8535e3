//! A crate outside the checkout runs the README's snippet.

use std::fmt::Write;
use std::fs;

use anyhow::{Context, Result};

use crate::builds::Workspace;
use crate::checklist::Checklist;
use crate::process::{Run, command, root};

pub fn check(list: &mut Checklist) {
    let tar = command("tar", "--version").works().then_some(()).ok_or("install tar");
    list.optional("the README's snippet runs from packaged crates", tar, from_packages);
    let git = command("git", "rev-parse HEAD").works().then_some(()).ok_or("it needs git and a git checkout");
    list.optional("the README's snippet runs from a git URL, at the last commit", git, from_git);
}

fn from_packages() -> Result<()> {
    let (workspace, unpacked) = (Workspace::read()?, tempfile::tempdir()?);
    let published: Vec<_> = workspace.packages.iter().filter(|package| package.publish.is_none()).collect();
    let selection = published.iter().flat_map(|package| ["--package", &package.name]);
    workspace.side_cargo("package --no-verify --allow-dirty").args(selection).run()?;

    let mut dependency = format!("kernary = \"{}\"\n\n[patch.crates-io]\n", workspace.library()?.version);
    for package in published {
        let stem = format!("{}-{}", package.name, package.version);
        let archive = workspace.side_target().join(format!("package/{stem}.crate"));
        command("tar", "-xzf").arg(archive).current_dir(unpacked.path()).run()?;
        // A JSON string is a TOML string too.
        let path = serde_json::to_string(&unpacked.path().join(stem))?;
        writeln!(dependency, "{} = {{ path = {path} }}", package.name)?;
    }
    run_snippet(&workspace, &dependency)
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

pub fn first_block(markdown: &str, language: &str) -> Option<String> {
    let mut lines = markdown.lines().skip_while(|line| !line.starts_with(&format!("```{language}")));
    lines.next()?;
    Some(lines.take_while(|line| !line.starts_with("```")).collect::<Vec<_>>().join("\n"))
}

/// The first block of Rust in `markdown`, within a `main` if it has none.
fn program_in(markdown: &str) -> Option<String> {
    let code = first_block(markdown, "rust")?;
    if code.contains("fn main(") {
        return Some(code);
    }
    Some(format!("fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{code}\nOk(())\n}}"))
}

#[cfg(test)]
mod tests {
    use super::program_in;

    #[test]
    fn the_first_block_of_rust_becomes_a_program() {
        let page = "```sh\nls\n```\n```rust\r\nfn main() {}\r\n```\n```rust\nlater\n```\n";
        assert_eq!(program_in(page).unwrap(), "fn main() {}");
        assert!(program_in("```rust\nlet a = 1;\n```").unwrap().contains("{\nlet a = 1;\nOk(())"));
        assert_eq!(program_in("```sh\nls\n```"), None);
    }
}
