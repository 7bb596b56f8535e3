//! The Rust side of `benches/cpu.py`, which starts this program and compares its times with PyTorch's.
//!
//! Each line of input is `PEER OP SHAPE`, and the answer is a line with the seconds that one call took. A call makes
//! its outputs and frees them again. Inputs are made at the first request for a problem, and rotate past the caches.

use std::collections::HashMap;
use std::hint::black_box;
use std::io;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Var;
use kernary::ops::{CopyInto, CrossEntropy, LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward};
use kernary::optim::{Lamb, LambConfig};
use kernary::{DType, Device, Fp6Weight, Layout, Tensor};

/// The copies of a problem's inputs, as in `benches/cpu.py`.
const SETS: usize = 4;
const EPS: f64 = 1e-6;

/// One call, on the set of inputs with this index.
type Work = Box<dyn FnMut(usize) -> Result<()>>;

fn main() -> Result<()> {
    let cpu = kernary::open("cpu")?;
    let mut problems: HashMap<String, (Work, usize)> = HashMap::new();
    for request in io::stdin().lines() {
        let request = request?;
        if !problems.contains_key(&request) {
            problems.insert(request.clone(), (prepare(&cpu, &request)?, 0));
        }
        let (work, calls) = problems.get_mut(&request).expect("it has just been prepared");
        let start = Instant::now();
        work(*calls % SETS)?;
        cpu.synchronize()?;
        println!("{}", start.elapsed().as_secs_f64());
        *calls += 1;
    }
    Ok(())
}

fn prepare(cpu: &Device, request: &str) -> Result<Work> {
    let [peer, op, shape] = request.split_whitespace().collect::<Vec<_>>()[..] else {
        bail!("a request must be `PEER OP SHAPE`, got `{request}`");
    };
    let sizes = (shape.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>())
        .with_context(|| format!("a shape must be sizes joined by `x`, got `{shape}`"))?;
    ensure!(!sizes.contains(&0), "every size must be positive, got `{shape}`");
    match (peer, op, &sizes[..]) {
        ("kernary", "rms_norm.fwd+bwd", &[rows, cols]) => norm(cpu, [rows, cols], false),
        ("kernary", "layer_norm.fwd+bwd", &[rows, cols]) => norm(cpu, [rows, cols], true),
        ("kernary", "cross_entropy.loss+grad", &[rows, classes]) => cross_entropy(cpu, [rows, classes]),
        ("kernary", "lamb", lens) => lamb(cpu, lens),
        ("kernary", "fp6_gemm", &[m, n, k]) => fp6_gemm(cpu, [m, n, k]),
        ("candle", "rms_norm.fwd+bwd", &[rows, cols]) => candle_norm([rows, cols], false),
        ("candle", "layer_norm.fwd+bwd", &[rows, cols]) => candle_norm([rows, cols], true),
        ("candle", "cross_entropy.loss+grad", &[rows, classes]) => candle_cross_entropy([rows, classes]),
        _ => bail!("`{request}` is not one of the problems of benches/cpu.py"),
    }
}

/// Values with a mean of 0 and a deviation of 1.
fn noise(shape: &[usize]) -> Vec<f32> {
    let mut random = fastrand::Rng::new();
    (0..shape.iter().product()).map(|_| (random.f32() - 0.5) * 12f32.sqrt()).collect()
}

fn labels([rows, classes]: [usize; 2]) -> Vec<i64> {
    (0..rows).map(|_| fastrand::i64(0..classes as i64)).collect()
}

fn sets<T>(make: impl Fn() -> Result<T>) -> Result<Vec<T>> {
    (0..SETS).map(|_| make()).collect()
}

fn random(cpu: &Device, shape: &[usize]) -> Result<Tensor> {
    Ok(cpu.upload(&noise(shape), shape)?)
}

fn norm(cpu: &Device, shape: [usize; 2], centred: bool) -> Result<Work> {
    let inputs = sets(|| Ok((random(cpu, &shape)?, random(cpu, &shape)?)))?;
    let (weight, bias, cpu) = (random(cpu, &shape[1..])?, random(cpu, &shape[1..])?, cpu.clone());
    Ok(Box::new(move |set| {
        let (x, dy) = &inputs[set];
        let mut y = cpu.zeros(x.layout())?;
        match centred {
            true => cpu.run(LayerNorm::new(x, &mut y).weight(&weight).bias(&bias).eps(EPS))?,
            false => cpu.run(RmsNorm::new(x, &mut y).weight(&weight).eps(EPS))?,
        }
        let (mut dx, mut dweight) = (cpu.zeros(x.layout())?, cpu.zeros(weight.layout())?);
        if centred {
            let mut dbias = cpu.zeros(bias.layout())?;
            let backward = LayerNormBackward::new(x, dy, &mut dx).weight(&weight).eps(EPS);
            cpu.run(backward.dweight(&mut dweight).dbias(&mut dbias))?;
        } else {
            cpu.run(RmsNormBackward::new(x, dy, &mut dx).weight(&weight).eps(EPS).dweight(&mut dweight))?;
        }
        Ok(())
    }))
}

fn cross_entropy(cpu: &Device, shape: [usize; 2]) -> Result<Work> {
    let (logits, labels) = (sets(|| random(cpu, &shape))?, cpu.upload(&labels(shape), &shape[..1])?);
    let cpu = cpu.clone();
    Ok(Box::new(move |set| {
        let mut loss = cpu.zeros(Layout::new(DType::F32, &[])?)?;
        let mut dlogits = cpu.zeros(logits[set].layout())?;
        Ok(cpu.run(CrossEntropy::new(&logits[set], &labels, &mut loss).dlogits(&mut dlogits))?)
    }))
}

/// timm's variant, which clips by the global norm.
fn lamb(cpu: &Device, lens: &[usize]) -> Result<Work> {
    let list = || lens.iter().map(|&len| random(cpu, &[len])).collect::<Result<Vec<_>>>();
    let (mut params, grads) = (list()?, list()?);
    let mut lamb = Lamb::new(cpu, &params, LambConfig::timm())?;
    Ok(Box::new(move |_| Ok(lamb.step(&mut params, &grads)?)))
}

fn fp6_gemm(cpu: &Device, [m, n, k]: [usize; 3]) -> Result<Work> {
    let dense = random(cpu, &[n, k])?;
    let weights = sets(|| Ok(Fp6Weight::quantize(&dense, DType::E3m2)?))?;
    let (mut x, cpu) = (cpu.zeros(Layout::new(DType::Bf16, &[m, k])?)?, cpu.clone());
    cpu.run(CopyInto::new(&random(&cpu, &[m, k])?, &mut x))?;
    Ok(Box::new(move |set| {
        let mut y = cpu.zeros(Layout::new(DType::Bf16, &[m, n])?)?;
        Ok(cpu.run(weights[set].gemm(&x, &mut y))?)
    }))
}

fn variable(shape: &[usize]) -> Result<Var> {
    Ok(Var::from_vec(noise(shape), shape, &candle_core::Device::Cpu)?)
}

/// candle's fused norms have no backward pass, so these are the ones that it trains with. Its `backward` takes no
/// upstream gradient, and is left to start from ones: a product with `dy` would be extra work.
fn candle_norm(shape: [usize; 2], centred: bool) -> Result<Work> {
    let (inputs, weight, bias) = (sets(|| variable(&shape))?, variable(&shape[1..])?, variable(&shape[1..])?);
    Ok(Box::new(move |set| {
        let y = match centred {
            true => candle_nn::ops::layer_norm_slow(&inputs[set], &weight, &bias, EPS as f32)?,
            false => candle_nn::ops::rms_norm_slow(&inputs[set], &weight, EPS as f32)?,
        };
        black_box(y.backward()?.get(&inputs[set]).context("candle gave no gradient")?);
        Ok(())
    }))
}

fn candle_cross_entropy(shape: [usize; 2]) -> Result<Work> {
    let logits = sets(|| variable(&shape))?;
    let labels = candle_core::Tensor::new(labels(shape), &candle_core::Device::Cpu)?;
    Ok(Box::new(move |set| {
        let loss = candle_nn::loss::cross_entropy(&logits[set], &labels)?;
        black_box(loss.backward()?.get(&logits[set]).context("candle gave no gradient")?);
        Ok(())
    }))
}
