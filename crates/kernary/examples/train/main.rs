//! Trains a small transformer on bytes with kernary's ops alone, then quantizes it to FP6 and draws text from it.
//!
//! ```text
//! cargo run --release --example train [-- TEXT_FILE --device D]
//! cargo build --release --example train --features mpi && mpirun -n 2 target/release/examples/train --mpi
//! ```
//!
//! `corpus` turns text into batches, `layers` and `attention` pair each op with its backward pass, and `model` stacks
//! them. `trainer` holds the optimizer, which with `--mpi` is sharded over ranks that each take a share of a batch.

mod attention;
mod corpus;
mod layers;
mod model;
#[cfg(test)]
mod tests;
mod trainer;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use kernary::backend::DeviceKind;
use kernary::{DType, View};

use corpus::Corpus;
use model::Model;
use trainer::Trainer;

const PEAK_LR: f64 = 0.02;

/// Trains a small transformer on bytes, quantizes its matrices to FP6, and draws text from it.
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// The text to learn [default: kernary's README and docs]
    text_file: Option<PathBuf>,
    /// The device, such as cpu or cuda:1 [default: the best one]
    #[arg(long)]
    device: Option<String>,
    /// How many batches to train on
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// How many sequences a batch has
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// How many bytes to draw at the end
    #[arg(long, default_value_t = 300)]
    draw: u16,
    /// Share each batch and the optimizer's state among the ranks that mpirun has started
    #[arg(long)]
    mpi: bool,
}

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // Mesa's layer for choosing a display's GPU complains where there is no display.
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    let Err(error) = train(&Options::parse(), &mut std::io::stdout()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn train(options: &Options, out: &mut impl Write) -> Result<()> {
    let device = options.device.as_deref();
    let ranks = options.mpi.then(|| trainer::join_ranks(device)).transpose()?;
    let dev = match &ranks {
        Some(ranks) => ranks.device().clone(),
        None => device.map_or_else(kernary::best, kernary::open)?,
    };
    let place = ranks.as_ref().map_or((0, 1), |ranks| (ranks.rank(), ranks.ranks()));
    let corpus = options.text_file.as_deref().map_or_else(Corpus::project_docs, Corpus::read)?;
    // Weights and batches come from the host, so every device starts from the same numbers.
    let mut rng = fastrand::Rng::with_seed(0);
    let (mut model, params) = Model::new(&dev, &mut rng)?;
    let size: usize = params.iter().map(|param| param.layout().len()).sum();
    let mut trainer = Trainer::new(&dev, ranks.as_ref(), params)?;

    // Every rank has the same parameters, so the first speaks for all.
    let out: &mut dyn Write = if place.0 == 0 { out } else { &mut std::io::sink() };
    writeln!(out, "device   {dev}")?;
    if let (Some(ranks), Trainer::Sharded(lamb)) = (&ranks, &trainer) {
        let (count, engine, collective) = (ranks.ranks(), ranks.engine(), lamb.gradient_collective().name());
        writeln!(out, "ranks    {count} over {engine}, which sum their gradients by {collective}")?;
    }
    writeln!(out, "text     {corpus}")?;
    writeln!(out, "model    {size} parameters, attending to the last {} bytes", model::CONTEXT)?;
    writeln!(out, "entropy  {:.3} bits per byte, from byte frequencies alone", corpus.entropy())?;
    writeln!(out, "\nloss in bits per byte\n{:<10} {:>8} {:>9}", "step", "training", "held out")?;

    let samples = corpus.samples(&dev)?;
    let mut report = |label: &str, model: &Model, params: &[View]| -> Result<()> {
        let [training, held_out] =
            [model.bits_per_byte(params, &samples[0])?, model.bits_per_byte(params, &samples[1])?];
        Ok(writeln!(out, "{label:<10} {training:>8.3} {held_out:>9.3}")?)
    };

    let start = Instant::now();
    report("0", &model, &trainer.params_and_grads()?.0)?;
    for step in 1..=options.steps {
        let (params, mut grads) = trainer.params_and_grads()?;
        model.compute_gradients(
            &params,
            &mut grads,
            &corpus.random_batch(&dev, options.batch.into(), place, &mut rng)?,
        )?;
        trainer.step(learning_rate(step, options.steps))?;

        if step % options.steps.div_ceil(10) == 0 || step == options.steps {
            report(&step.to_string(), &model, &trainer.params_and_grads()?.0)?;
        }
    }
    let seconds = start.elapsed().as_secs_f64();

    let (params, _) = trainer.params_and_grads()?;
    for format in [DType::E3m2, DType::E2m3] {
        model.quantize(&params, format)?;
        report(&format!("FP6 {format}"), &model, &params)?;
    }
    let drawn = model.write_on(&params, corpus.prompt(), options.draw.into())?;
    let printable = String::from_utf8_lossy(&drawn).replace(|c: char| c.is_control() && c != '\n', " ");
    writeln!(out, "\ndrawn from the FP6 model\n{printable}")?;
    if dev.info().kind == DeviceKind::StandIn {
        return Ok(writeln!(out, "\ntrained on a stand-in, whose speed means nothing")?);
    }
    Ok(writeln!(out, "\ntrained in {seconds:.1} s")?)
}

/// Rises over the first tenth of the steps, then falls towards zero.
fn learning_rate(step: u32, steps: u32) -> f64 {
    let progress = (f64::from(step) - 0.5) / f64::from(steps);
    PEAK_LR * f64::min(progress / 0.1, (1.0 - progress) / 0.9)
}
