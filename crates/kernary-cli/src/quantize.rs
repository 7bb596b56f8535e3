//! `kernary quantize`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use indicatif::DecimalBytes;
use kernary::checkpoint::{Quantizer, Report, TensorReport};
use kernary::ops::ScaleRule;
use kernary::{DType, Fp6Scheme};
use serde::Serialize;
use serde_json::{Value, json};

use crate::interruption::Interruption;
use crate::output::{self, JSON_VERSION, Progress};

const AFTER_HELP: &str = "\
By default every matrix named *.weight is quantized, but for embeddings, output heads, norms, MoE routers and adapters.
A folder's other files and subfolders are copied.
A PATTERN has the wildcards *, ? and [...], and matches the whole name of a tensor, a layer or a module.

Examples:
  kernary quantize model model-fp6 --format e3m2 --scales channel
  kernary quantize model model-mxfp6 --exclude '*.down_proj' --exclude model.layers.0
  kernary quantize model.safetensors fp6.safetensors --include '*' --include lm_head";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A Hugging Face model's folder or a safetensors file, in f32, f16 or bf16
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The folder or file to make. It must not exist, unless it is an empty folder
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The bits of exponent and of mantissa
    #[arg(long, value_enum, default_value = "e2m3")]
    format: Format,
    /// Which weights share a scale
    #[arg(long, value_enum, default_value = "block")]
    scales: Scales,
    /// How a block's scale is chosen [default: even]
    #[arg(long, value_enum)]
    scale_rule: Option<Rule>,
    /// Quantize only what one of these matches. Spelling out a layer, as in lm_head, overrides the defaults
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave what one of these matches
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// The device that rounds the weights
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// The wider range, up to 28
    E3m2,
    /// The finer steps, up to 7.5
    E2m3,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Scales {
    /// An f32 for each row
    Channel,
    /// MXFP6 in AMD Quark's layout: a power of two for each 32 weights
    Block,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Rule {
    /// Quark's: from the largest weight, once that is rounded
    Even,
    /// The OCP specification's: the largest weights may saturate
    Floor,
}

impl Args {
    fn rule(&self) -> Result<Option<Rule>> {
        match (self.scales, self.scale_rule) {
            (Scales::Channel, Some(_)) => {
                bail!("--scale-rule is for block scales; leave out --scales channel")
            }
            (Scales::Channel, None) => Ok(None),
            (Scales::Block, rule) => Ok(rule.or(Some(Rule::Even))),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let rule = args.rule()?;
    let format = match args.format {
        Format::E3m2 => DType::E3m2,
        Format::E2m3 => DType::E2m3,
    };
    let quantizer = Quantizer::new(match rule {
        None => Fp6Scheme::per_channel(format),
        Some(Rule::Even) => Fp6Scheme::per_block(format, ScaleRule::Even),
        Some(Rule::Floor) => Fp6Scheme::per_block(format, ScaleRule::Floor),
    });
    let quantizer = args.include.iter().fold(quantizer, Quantizer::include);
    let report = quantize(&args.exclude.iter().fold(quantizer, Quantizer::exclude), args)?;
    if !args.json {
        return print_table(&report, args);
    }
    let names =
        |paths: &[PathBuf]| json!(paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>());
    let (input_bytes, output_bytes) = total_bytes(&report);
    output::print_json(&json!({
        "version": JSON_VERSION, "format": format.name(), "scales": args.scales, "scale_rule": rule,
        "input_bytes": input_bytes, "output_bytes": output_bytes,
        "tensors": report.tensors.iter().map(tensor_json).collect::<Vec<_>>(),
        "copied_files": names(&report.copied_files), "skipped_files": names(&report.skipped_files),
    }))
}

/// A signal stops the run at the next tensor, so that it can remove what it has written.
fn quantize(quantizer: &Quantizer, args: &Args) -> Result<Report> {
    let device = kernary::open(&args.device)?;
    let (interruption, mut progress) = (Interruption::watch()?, Progress::new());
    let report = quantizer.run_with_progress(&device, &args.input, &args.output, |step| {
        progress.show(step.done, step.total, step.next.unwrap_or_default());
        if interruption.has_come() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    drop(progress);
    if interruption.has_come() {
        if let Err(error) = &report {
            output::note(format_args!("error: {error}"));
        }
        interruption.die()?;
    }
    Ok(report?)
}

fn total_bytes(report: &Report) -> (u64, u64) {
    let sum = |bytes: fn(&TensorReport) -> u64| report.tensors.iter().map(bytes).sum();
    (sum(|tensor| tensor.input_bytes), sum(|tensor| tensor.output_bytes))
}

fn tensor_json(tensor: &TensorReport) -> Value {
    json!({
        "name": tensor.name, "shape": tensor.shape, "left": tensor.left,
        "input_bytes": tensor.input_bytes, "output_bytes": tensor.output_bytes,
        "relative_error": tensor.relative_error, "max_error": tensor.max_error,
    })
}

fn print_table(report: &Report, args: &Args) -> Result<()> {
    let width = report.tensors.iter().map(|tensor| tensor.name.len()).fold(6, usize::max);
    let row = |[name, shape, before, after, error]: [&str; 5]| {
        output::print(format_args!("{name:width$}  {shape:>13}  {before:>10}  {after:>10}  {error}"))
    };
    let size = |bytes| DecimalBytes(bytes).to_string();
    row(["tensor", "shape", "before", "after", "relative error"])?;
    for tensor in &report.tensors {
        let shape = tensor.shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let error = match &tensor.left {
            Some(reason) => format!("left: {reason}"),
            None => format!("{:.2}%", 100.0 * tensor.relative_error),
        };
        let name = tensor.name.escape_debug().to_string();
        row([&name, &shape, &size(tensor.input_bytes), &size(tensor.output_bytes), &error])?;
    }
    for (verb, paths) in [("Copied", &report.copied_files), ("Did not copy", &report.skipped_files)] {
        if !paths.is_empty() {
            let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
            output::print(format_args!("{verb} {}", names.join(", ")))?;
        }
    }
    let quantized = report.tensors.iter().filter(|tensor| tensor.left.is_none()).count();
    let (before, after) = total_bytes(report);
    output::print(format_args!(
        "Wrote {}: {quantized} of {} tensors in FP6, {} in place of {}",
        args.output.display(),
        report.tensors.len(),
        size(after),
        size(before),
    ))
}
