//! The backend of docs/backends.md, which is built outside the workspace.

use std::fs;

use anyhow::{Result, ensure};

use crate::builds::Workspace;
use crate::process::{Run, root};

pub const CRATE: &str = "examples/thread-backend";

pub fn check() -> Result<()> {
    let (folder, guide) = (root().join(CRATE), fs::read_to_string(root().join("docs/backends.md"))?);
    let shows = |text: &str| guide.replace('\r', "").contains(&format!("\n{}```\n", text.replace('\r', "")));
    let mut files = vec![folder.join("Cargo.toml")];
    for subfolder in ["src", "tests", "examples"] {
        for entry in fs::read_dir(folder.join(subfolder))? {
            files.push(entry?.path());
        }
    }
    for file in files {
        ensure!(shows(&fs::read_to_string(&file)?), "no block of the guide equals {}", file.display());
    }

    // The workspace's versions of other crates are already downloaded.
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    let workspace = Workspace::read()?;
    workspace.side_cargo("test --test conformance -- --nocapture").current_dir(&folder).run()?;
    let printed = workspace.side_cargo("run --example calls").current_dir(&folder).read()?;
    ensure!(shows(&printed), "no block of the guide equals what the example prints:\n{printed}");
    Ok(())
}
