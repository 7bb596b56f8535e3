//! Streams text from a Llama, Qwen or Granite in a Hugging Face folder, in 16 bits or FP6, on any backend.
//!
//! ```text
//! cargo run --release --example generate -- FOLDER "The capital of France is" [--quantize blocks --device D]
//! ```
//!
//! `model` is the decoder, `weights` loads it, `config` reads its settings, and `sampler` draws its tokens.

mod config;
mod model;
mod penalty;
mod sampler;
mod weights;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use kernary::backend::DeviceKind;
use kernary::checkpoint::Checkpoint;
use kernary::{Call, DType, Device, Graph};
use tokenizers::Tokenizer;

use config::Config;
use model::{Activations, Cache, Model, Quantize};
use sampler::{Generation, Sampler, Sampling};
use weights::Loader;

/// The most tokens of a prompt in one pass.
const CHUNK: usize = 4096;

/// Continues a prompt with a Llama, Qwen or Granite.
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// A folder with config.json, tokenizer.json and safetensors files, as they are or from `kernary quantize`
    folder: PathBuf,
    /// The text to continue
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    tokens: u32,
    #[command(flatten)]
    sampling: Sampling,
    /// How many continuations to draw at once. The first is streamed
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Round weights to FP6 as they are loaded
    #[arg(long)]
    quantize: Option<Quantize>,
    /// Let products with FP6 weights round their activations to 8 bits
    #[arg(long)]
    round_activations: bool,
    /// Take and print numbers of tokens instead of text, and need no tokenizer
    #[arg(long)]
    ids: bool,
    /// Use noise for weights, to time a model from its config.json alone
    #[arg(long)]
    random_weights: bool,
    /// The device, such as cpu or cuda:1 [default: the best one]
    #[arg(long)]
    device: Option<String>,
}

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // Mesa's layer for choosing a display's GPU complains where there is no display.
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    let Err(error) = generate(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn load(options: &Options, dev: &Device) -> Result<Model> {
    let config = Config::read(&options.folder)?;
    let checkpoint = (!options.random_weights).then(|| Checkpoint::open(&options.folder)).transpose()?;
    let stored = checkpoint
        .as_ref()
        .and_then(|files| files.entry("model.norm.weight"))
        .map(|norm| norm.stored_dtype());
    let dtype = match stored {
        Some("F32") => DType::F32,
        Some("F16") => DType::F16,
        _ => DType::Bf16,
    };
    let has_fp6 = checkpoint.iter().flat_map(Checkpoint::entries).any(|entry| entry.fp6_format().is_some());
    ensure!(
        !options.round_activations || has_fp6 || options.quantize.is_some(),
        "`--round-activations` needs weights in FP6, but the folder has none; add `--quantize`"
    );
    let loader =
        Loader { dev: dev.clone(), checkpoint, dtype, rounds_activations: options.round_activations };
    Model::load(config, &loader, options.quantize)
}

/// Sequences under way.
struct Decoder<'a> {
    model: &'a Model,
    cache: Cache,
    room: Activations,
    sampler: Sampler,
}

impl Decoder<'_> {
    /// Gives every sequence the prompt, and draws its first token.
    fn read(&mut self, prompt: &[u32]) -> Result<()> {
        let Self { model, cache, sampler, .. } = self;
        let (dev, batch) = (sampler.tokens.device().clone(), sampler.tokens.shape()[0]);
        let run = &mut |call: Call<'_>| dev.run(call);
        for (chunk, start) in prompt.chunks(CHUNK).zip((0u32..).step_by(CHUNK)) {
            let (given, mut room) = (
                dev.upload(&chunk.repeat(batch), &[batch, chunk.len()])?,
                model.activations(batch, chunk.len())?,
            );
            dev.write(&mut cache.lengths, &vec![start; batch])?;
            model.forward(given.view(), cache, &mut room, run)?;
            dev.write(&mut cache.lengths, &vec![start + chunk.len() as u32 - 1; batch])?;
            sampler.start(prompt)?;
            sampler.draw(&room.logits, &mut cache.lengths, run)?;
        }
        Ok(())
    }

    /// One graph, which serves every later token.
    fn record_step(&mut self) -> Result<Graph> {
        let Self { model, cache, room, sampler } = self;
        let (dev, mut plans) = (sampler.tokens.device().clone(), Vec::new());
        let plan = &mut |call: Call<'_>| dev.plan(call).map(|plan| plans.push(plan));
        model.forward(sampler.tokens.view(), cache, room, plan)?;
        sampler.draw(&room.logits, &mut cache.lengths, plan)?;
        Ok(dev.capture(plans)?)
    }
}

fn encode(options: &Options, tokenizer: Option<&Tokenizer>) -> Result<Vec<u32>> {
    let prompt = match tokenizer {
        Some(tokenizer) => tokenizer
            .encode(options.prompt.as_str(), true)
            .map_err(|error| anyhow!(error))?
            .get_ids()
            .to_vec(),
        None => options
            .prompt
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<_, _>>()
            .context("with `--ids`, the prompt must be numbers")?,
    };
    ensure!(!prompt.is_empty(), "the prompt has no tokens, but needs at least one");
    Ok(prompt)
}

#[allow(unsafe_code)]
fn generate(options: &Options) -> Result<()> {
    let path = options.folder.join("tokenizer.json");
    let tokenizer = (!options.ids).then(|| Tokenizer::from_file(&path)).transpose();
    let tokenizer = tokenizer.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    let prompt = encode(options, tokenizer.as_ref())?;
    let dev = options.device.as_deref().map_or_else(kernary::best, kernary::open)?;
    let (model, batch) = (&load(options, &dev)?, usize::from(options.batch));
    let generation =
        if options.random_weights { Generation::default() } else { Generation::read(&options.folder)? };
    let vocabulary = model.config.vocab_size;
    if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
        bail!("the prompt has token {token}, but the model's are below {vocabulary}");
    }

    let (cache, room) =
        (model.cache(batch, prompt.len() + options.tokens as usize)?, model.activations(batch, 1)?);
    let mut sampling = options.sampling;
    sampling.temperature *= model.config.logits_scaling.unwrap_or(1.0);
    let sampler = Sampler::new(sampling, &generation, &room.logits)?;
    let mut decoder = Decoder { model, cache, room, sampler };
    let mut step = decoder.record_step()?;
    if options.random_weights {
        // Its first pass compiles.
        decoder.read(&prompt)?;
    }
    dev.synchronize()?;
    let start = Instant::now();
    decoder.read(&prompt)?;
    let mut drawn = dev.download::<u32>(&decoder.sampler.tokens)?;
    let (reading, start) = (start.elapsed(), Instant::now());

    let (mut out, mut stream) =
        (std::io::stdout().lock(), tokenizer.as_ref().map(|it| it.decode_stream(true)));
    let mut show = |token: u32| match &mut stream {
        Some(stream) => stream.step(token).map(Option::unwrap_or_default).map_err(|error| anyhow!(error)),
        None => Ok(format!("{token} ")),
    };
    for &token in &prompt {
        write!(out, "{}", show(token)?)?;
    }
    let (mut texts, mut steps) = (vec![Vec::new(); batch], 0);
    let has_ended = |text: &Vec<u32>| {
        text.len() == options.tokens as usize || text.last().is_some_and(|&it| generation.stops_at(it))
    };
    loop {
        if !has_ended(&texts[0]) {
            write!(out, "{}", show(drawn[0])?).and_then(|()| out.flush())?;
        }
        texts
            .iter_mut()
            .zip(drawn)
            .filter(|(text, _)| !has_ended(text))
            .for_each(|(text, token)| text.push(token));
        if texts.iter().all(has_ended) {
            break;
        }
        // SAFETY: the graph's tensors belong to `model` and `decoder`, which are alive and which no other thread has.
        unsafe { step.replay()? };
        (drawn, steps) = (dev.download(&decoder.sampler.tokens)?, steps + 1);
    }
    let each = start.elapsed().as_secs_f64() * 1e3 / f64::from(steps);
    for text in texts[1..].iter().map(|text| [&prompt[..], text].concat()) {
        let shown = match &tokenizer {
            Some(tokenizer) => tokenizer.decode(&text, true).map_err(|error| anyhow!(error))?,
            None => text.iter().map(|token| format!("{token} ")).collect(),
        };
        write!(out, "\n\n{shown}")?;
    }
    writeln!(out)?;
    if steps > 0 && dev.info().kind != DeviceKind::StandIn {
        let (tokens, reading) = (prompt.len(), reading.as_secs_f64() * 1e3);
        eprintln!("{dev}: {reading:.1} ms for a prompt of {tokens} tokens, then {each:.3} ms a token");
    }
    Ok(())
}
