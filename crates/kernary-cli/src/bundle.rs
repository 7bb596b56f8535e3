//! `kernary compile --record`.

use std::path::PathBuf;

use anyhow::Result;

use crate::output::{OutputFile, note, print};

#[derive(clap::Args)]
#[group(id = "bundling", requires_all = ["record", "bundle"], conflicts_with_all = ["filter", "tier", "draws", "seed", "json", "verbose"])]
pub struct Args {
    /// Compile the calls in this file, which a program wrote under KERNARY_RECORD, for each target
    #[arg(long, value_name = "FILE", required = false)]
    record: PathBuf,
    /// Write their kernels to this file, for KERNARY_BUNDLE
    #[arg(long, value_name = "FILE", required = false)]
    bundle: PathBuf,
}

pub fn compile(Args { record, bundle }: &Args, targets: &[String]) -> Result<()> {
    let file = OutputFile::new(bundle)?;
    file.require_distinct(record)?;
    note(format_args!("compiling {} for {}", record.display(), targets.join(", ")));
    let bytes = kernary::bundle::compile(record, &Vec::from_iter(targets.iter().map(String::as_str)), &[])?;
    file.write(&bytes)?;
    print(format_args!("wrote {}, of {} KiB", bundle.display(), bytes.len().div_ceil(1 << 10)))
}
