//! The examples of the released commit's docs, run against today's code.
//!
//! A checkout may be too shallow to have that commit, so they are kept as fixtures. The Python package's tests run
//! those in Python.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::checklist::Checklist;
use crate::examples::{self, Block};
use crate::guide;
use crate::process::{Artifacts, Run, command, root, say};

const COMMIT: &str = "f6566588000b24ffa29bfd7b2baebdcda5322109";
const FOLDER: &str = "tests/data/v1/examples";
/// The crates that the examples in Rust use.
const CRATES: &[&str] = &[
    "kernary",
    "kernary_candle",
    "kernary_conformance",
    "kernary_core",
    "kernary_cpu",
    "candle_core",
    "candle_nn",
    "safetensors",
    "tempfile",
];

pub fn check(list: &mut Checklist, artifacts: &Arc<Artifacts>) {
    let (for_rust, for_backend) = (artifacts.clone(), artifacts.clone());
    list.check("the released examples in Rust", move || {
        let page = root().join(FOLDER).join("rust.md");
        let count = examples::in_markdown(&fs::read_to_string(&page)?).len();
        let output = for_rust.compiler("rustdoc", CRATES)?.arg("--test").arg(page).read()?;
        say(output.trim_end());
        let passed = output.lines().filter(|line| line.ends_with("... ok")).count();
        ensure!(passed == count, "{passed} of {count} examples ran");
        Ok(())
    });
    list.check("the released examples of a backend", move || {
        let folder = tempfile::tempdir()?;
        for block in examples::in_markdown(&fs::read_to_string(root().join(FOLDER).join("backend.md"))?) {
            let path = folder.path().join(block.heading);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, block.code)?;
        }
        guide::run(&for_backend, &folder.path().join(guide::CRATE)).map(say)
    });
}

pub fn write() -> Result<()> {
    fs::create_dir_all(root().join(FOLDER))?;
    fixtures()?.into_iter().try_for_each(|(name, text)| Ok(fs::write(root().join(FOLDER).join(name), text)?))
}

pub fn check_fixtures() -> Result<()> {
    for (name, text) in fixtures()? {
        let found = fs::read_to_string(root().join(FOLDER).join(name))?;
        ensure!(
            found.lines().eq(text.lines()),
            "{FOLDER}/{name} has changed; run `cargo xtask released-examples`"
        );
    }
    Ok(())
}

/// Each file's name and text. An example's heading is the path that it came from.
fn fixtures() -> Result<BTreeMap<&'static str, String>> {
    let listing = command("git", "ls-tree -r --name-only").arg(COMMIT).read();
    let listing = listing.context("the released commit is missing; run `git fetch --unshallow`")?;
    let mut fixtures = BTreeMap::new();
    for path in listing.lines() {
        let text = || command("git", "show").arg(format!("{COMMIT}:{path}")).read();
        let is_backend = path.starts_with(guide::CRATE);
        let blocks = match path.rsplit_once('.').unwrap_or_default().1 {
            "rs" if is_backend => vec![Block { heading: String::new(), tags: "rust".into(), code: text()? }],
            "rs" if path.starts_with("crates/") => examples::in_rust(&text()?),
            "py" if path.starts_with("crates/kernary-py/python/") => examples::in_python(&text()?),
            // The guide's blocks are the backend's files.
            "md" if path != "docs/backends.md" => examples::in_markdown(&text()?),
            _ => continue,
        };
        for Block { tags, code, .. } in blocks {
            let name = match tags.split(',').next() {
                _ if is_backend => "backend.md",
                Some("rust") => "rust.md",
                Some("python" | "pycon") => "python.md",
                _ => continue,
            };
            let notice = || {
                format!(
                    "<!-- From commit {COMMIT:.7}, by `cargo xtask released-examples`. Do not edit. -->\n"
                )
            };
            *fixtures.entry(name).or_insert_with(notice) += &format!("\n# {path}\n\n```{tags}\n{code}```\n");
        }
    }
    Ok(fixtures)
}
