//! Times a sharded LAMB step with one rank against the fused step and the collectives, on BERT-large's tensors.
//!
//! ```text
//! cargo run --release --example sharded_step [-- --device cuda]
//! ```
//!
//! It fails if a sharded step takes more than 1.25 times the fused one, or gives other values.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use kernary::backend::DeviceKind;
use kernary::collective::{Communicator, Reduction, UniqueId};
use kernary::ops::CopyInto;
use kernary::optim::{Lamb, LambConfig};
use kernary::policy::GradientCollective;
use kernary::{DType, Device, Layout, Tensor};

const LIMIT: f64 = 1.25;

/// Times a sharded LAMB step with one rank.
#[derive(Parser)]
#[command(name = "sharded_step")]
struct Options {
    /// A device with a collective library: cuda, rocm or hpu
    #[arg(long, default_value = "cuda")]
    device: String,
    /// The model's width, which is BERT-large's by default
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(1..))]
    width: u16,
    /// How many steps are queued for each timing
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// How many timings each median is of
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

/// The number of elements in each tensor.
fn bert_sizes(h: usize) -> Vec<usize> {
    let layer = [[h * h, h].repeat(4), vec![h, h, 4 * h * h, 4 * h, 4 * h * h, h, h, h]].concat();
    [vec![30522 * h, 512 * h, 2 * h, h, h], layer.repeat(24), vec![h * h, h]].concat()
}

/// The lengths of the optimizer's buckets, but for their padding.
fn bucket_lens(sizes: &[usize], bucket_bytes: usize) -> Vec<usize> {
    let mut lens = Vec::new();
    for &size in sizes {
        match lens.last_mut() {
            Some(len) if *len + size <= bucket_bytes / size_of::<f32>() => *len += size,
            _ => lens.push(size),
        }
    }
    lens
}

/// The median milliseconds of one call of each of `works`, on the device and on the host. They take turns.
fn medians<const N: usize>(
    dev: &Device,
    options: &Options,
    mut works: [&mut dyn FnMut() -> kernary::Result<()>; N],
) -> Result<[[f64; 2]; N]> {
    let mut times = [(); N].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..options.rounds {
        for (work, [on_device, on_host]) in works.iter_mut().zip(&mut times) {
            on_device.push(dev.time(|| (0..options.steps).try_for_each(|_| work()))? / options.steps);
            // With the queue empty, so that no launch waits for room in it.
            let start = Instant::now();
            work()?;
            on_host.push(start.elapsed());
            dev.synchronize()?;
        }
    }
    Ok(times.map(|pair| {
        pair.map(|mut times| {
            times.sort();
            times[times.len() / 2].as_secs_f64() * 1e3
        })
    }))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let dev = kernary::open(&options.device)?;
    let ranks = Communicator::new(&dev, &UniqueId::new(&dev)?, 0, 1)?;
    let sizes = bert_sizes(options.width.into());
    println!("{dev}, one rank over {}", ranks.engine());
    println!("{} tensors of {} parameters in f32", sizes.len(), sizes.iter().sum::<usize>());

    let (mut rng, largest) = (fastrand::Rng::with_seed(0), sizes.iter().copied().max().unwrap_or(0));
    let noise = Vec::from_iter((0..2 * largest).map(|_| rng.f32() - 0.5));
    let tensors = |from: usize| -> kernary::Result<Vec<Tensor>> {
        sizes.iter().map(|&size| dev.upload(&noise[from..][..size], &[size])).collect()
    };
    let zeros = |len: usize| dev.zeros(Layout::new(DType::F32, &[len])?);
    let lens = bucket_lens(&sizes, dev.target().policy().bucket_bytes());
    let mut buckets = lens.into_iter().map(zeros).collect::<kernary::Result<Vec<_>>>()?;
    let (mut norms, mut squares, mut is_met) = (zeros(1)?, zeros(2 * sizes.len())?, true);

    for clips in [false, true] {
        let config = LambConfig::deepspeed().weight_decay(0.01).max_grad_norm(clips.then_some(1.0));
        let (mut params, grads) = (tensors(0)?, tensors(largest)?);
        let mut fused = Lamb::new(&dev, &params, config)?;
        let mut sharded = Lamb::builder(&[config]).build_sharded(&ranks, params.iter().map(|p| (p, 0)))?;
        // One rank's sum leaves these as they are.
        for (grad, place) in grads.iter().zip(sharded.params_and_grads()?.1) {
            dev.run(CopyInto::new(grad, place))?;
        }
        let collective = sharded.gradient_collective();
        let mut collectives = || {
            buckets.iter_mut().try_for_each(|bucket| match collective {
                GradientCollective::AllReduce => ranks.all_reduce(bucket, Reduction::Sum),
                _ => ranks.reduce_scatter_in_place(bucket, Reduction::Sum),
            })?;
            if clips {
                ranks.all_gather_in_place(&mut norms)?;
            }
            ranks.all_reduce(&mut squares, Reduction::Sum)?;
            buckets.iter_mut().try_for_each(|bucket| ranks.all_gather_in_place(bucket))
        };
        // The first steps compile.
        fused.step(&mut params, &grads).and_then(|()| sharded.step())?;
        let [alone, exchange, together] = medians(
            &dev,
            &options,
            [&mut || fused.step(&mut params, &grads), &mut collectives, &mut || sharded.step()],
        )?;

        let mut difference = 0f32;
        for (param, own) in params.iter().zip(sharded.params()?) {
            let pairs = dev.download::<f32>(param)?.into_iter().zip(dev.download::<f32>(own)?);
            difference =
                pairs.map(|(a, b)| (a - b).abs()).chain([difference]).max_by(f32::total_cmp).unwrap_or(0.0);
        }
        let clipping = if clips { "with" } else { "without" };
        println!("\n{clipping} clipping, by {} in {} buckets", collective.name(), buckets.len());
        println!("  {} steps differ from the fused ones by at most {difference:e}", sharded.step_count()?);
        ensure!(difference < 1e-5, "the sharded steps give other values");
        if dev.info().kind == DeviceKind::StandIn {
            println!("  on a stand-in, whose speed means nothing");
            continue;
        }
        for (name, [device, host]) in
            [("fused step", alone), ("collectives", exchange), ("sharded step", together)]
        {
            println!("  {name:<13}{device:>8.3} ms, queued in {host:.3} ms");
        }
        // One rank's collectives cost only host time, which hides behind the kernels, so none is taken off.
        let ratio = together[0] / alone[0];
        println!("  sharded / fused = {ratio:.3}, and the limit is {LIMIT}");
        is_met &= ratio <= LIMIT;
    }
    ensure!(is_met, "a sharded step is over the limit");
    Ok(())
}
