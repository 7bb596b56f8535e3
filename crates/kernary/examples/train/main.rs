//! Trains a byte-level language model with kernary's ops alone, then quantizes it to FP6.
//!
//! ```text
//! cargo run --release --example train [-- TEXT_FILE --device D]
//! ```
//!
//! `corpus` turns text into batches, `layers` wraps each op with its backward pass, and `model` stacks them.

mod corpus;
mod layers;
mod model;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use kernary::DType;
use kernary::backend::DeviceKind;
use kernary::optim::{Lamb, LambConfig};

use corpus::Corpus;
use model::Model;

const BATCH: usize = 256;
const PEAK_LR: f64 = 0.02;

/// Trains a small byte-level language model, then quantizes its matrices to FP6.
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// The text to learn [default: kernary's README and docs]
    text_file: Option<PathBuf>,
    /// The device, such as cpu or cuda:1 [default: the best one]
    #[arg(long)]
    device: Option<String>,
    /// How many batches to train on
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

fn main() -> ExitCode {
    let Err(error) = train(&Options::parse(), &mut std::io::stdout()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn train(options: &Options, out: &mut impl Write) -> Result<()> {
    let dev = options.device.as_deref().map_or_else(kernary::best, kernary::open)?;
    let corpus = options.text_file.as_deref().map_or_else(Corpus::project_docs, Corpus::read)?;
    // Weights and batches come from the host, so every device starts from the same numbers.
    let mut rng = fastrand::Rng::with_seed(0);
    let mut model = Model::new(&dev, &mut rng)?;

    // Matrices decay, strongly since the text is short, and gains do not. Clipping sees both groups.
    let config = LambConfig::optax().max_grad_norm(Some(1.0));
    let params = model.params();
    let size: usize = params.iter().map(|param| param.value.layout().len()).sum();
    let grouped = params.iter().map(|param| (&param.value, usize::from(param.value.shape().len() == 1)));
    let mut lamb = Lamb::with_groups(&dev, grouped, &[config.weight_decay(0.5), config])?;

    writeln!(out, "device   {dev}")?;
    writeln!(out, "text     {corpus}")?;
    writeln!(out, "model    {size} parameters, reading {} bytes to predict the next", model::CONTEXT)?;
    writeln!(out, "entropy  {:.3} bits per byte, from byte frequencies alone", corpus.entropy())?;
    writeln!(out, "\nloss in bits per byte\n{:<10} {:>8} {:>9}", "step", "training", "held out")?;

    let samples = corpus.samples(&dev)?;
    let mut report = |label: &str, model: &Model| -> Result<()> {
        let [training, held_out] = [model.bits_per_byte(&samples[0])?, model.bits_per_byte(&samples[1])?];
        Ok(writeln!(out, "{label:<10} {training:>8.3} {held_out:>9.3}")?)
    };

    let start = Instant::now();
    report("0", &model)?;
    for step in 1..=options.steps {
        model.compute_gradients(&corpus.random_batch(&dev, BATCH, &mut rng)?)?;
        for config in lamb.configs_mut() {
            config.lr = learning_rate(step, options.steps);
        }
        let (values, grads): (Vec<_>, Vec<_>) =
            model.params().into_iter().map(|param| (&mut param.value, &param.grad)).unzip();
        lamb.step(values, grads)?;

        if step % options.steps.div_ceil(10) == 0 || step == options.steps {
            report(&step.to_string(), &model)?;
        }
    }
    let seconds = start.elapsed().as_secs_f64();

    for format in [DType::E3m2, DType::E2m3] {
        model.quantize(format)?;
        report(&format!("FP6 {format}"), &model)?;
    }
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
