//! CUDA's kernels compile for each target, with no card.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::checklist::Checklist;
use crate::devices::draws;
use crate::process::Run;
use crate::program::{Backend, Program};

/// The oldest target and the first with clusters, which between them take the source's branches both ways.
const USUAL: [&str; 2] = ["sm_75", "sm_90"];

pub fn check(list: &mut Checklist, program: &Program, cuda: &Backend, is_full: bool) {
    match &cuda.compiler {
        Some(compiler) if compiler.available => {
            for target in cuda.targets.iter().filter(|target| is_full || USUAL.contains(&target.as_str())) {
                let (program, target) = (program.clone(), target.clone());
                list.check(&format!("every kernel compiles for {target}"), move || {
                    compile(&program, &target, if is_full { "full" } else { "quick" })
                });
            }
            for target in USUAL {
                let mut compile = program.command();
                compile.args(["compile", "--target", target]).args(draws("cuda", is_full));
                list.check(&format!("the draws compile for {target}"), move || compile.run());
            }
        }
        compiler => list.missing(
            "CUDA kernels compile for each target",
            compiler.as_ref().map_or("the program names no compiler", |compiler| &compiler.description),
        ),
    }
}

fn compile(program: &Program, target: &str, tier: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Report {
        outcomes: Vec<Built>,
    }
    #[derive(Deserialize)]
    struct Built {
        kernel: Option<String>,
    }
    let mut missing: BTreeSet<_> =
        program.ops(target)?.rows.into_iter().flat_map(|row| row.kernels).collect();
    // An empty cache, so that everything is compiled.
    let folder = tempfile::tempdir()?;
    let json = folder.path().join("report.json");
    let mut command = program.command();
    command.args(["compile", "--tier", tier, "--target", target, "--json"]).arg(&json);
    command.env("KERNARY_CACHE_DIR", folder.path()).run()?;
    let Report { outcomes } = serde_json::from_slice(&fs::read(&json)?)?;
    outcomes.into_iter().filter_map(|built| built.kernel).for_each(|kernel| _ = missing.remove(&kernel));
    ensure!(missing.is_empty(), "no case that was compiled reaches {missing:?}");
    Ok(())
}
