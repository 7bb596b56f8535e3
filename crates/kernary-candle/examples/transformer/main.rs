//! Trains a small byte-level transformer in candle with kernary's ops and optimizer, then quantizes it to FP6.
//!
//! ```text
//! cargo run --release -p kernary-candle --example transformer -- README.md docs/*.md
//! ```

mod model;
mod training;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use clap::Parser;

use model::Size;
use training::Run;

/// Trains a small byte-level transformer, on CUDA if it was built with that feature.
#[derive(Parser)]
#[command(name = "transformer")]
struct Options {
    /// The text to learn
    #[arg(required = true)]
    text_files: Vec<PathBuf>,
    /// How many batches to train on
    #[arg(long, default_value_t = 300)]
    steps: usize,
    /// Trains in bf16, which candle multiplies only on a GPU
    #[arg(long)]
    bf16: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut text = Vec::new();
    for path in &options.text_files {
        text.extend(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let run = Run {
        size: Size { layers: 2, heads: 4, context: 64 },
        batch: 16,
        steps: options.steps,
        dtype: if options.bf16 { DType::BF16 } else { DType::F32 },
        device: Device::cuda_if_available(0)?,
    };
    println!("learning {} bytes in {} on {:?}", text.len(), run.dtype.as_str(), run.device.location());
    println!("\n{:<10} held-out bits per byte", "step");
    let start = Instant::now();
    run.train(&text, |label, bits| println!("{label:<10} {bits:.3}"))?;
    println!("\ntrained in {:.1} s", start.elapsed().as_secs_f64());
    Ok(())
}
