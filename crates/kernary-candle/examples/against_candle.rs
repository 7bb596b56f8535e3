//! Times this crate's ops against candle's own on the CPU, in f32, on small and large inputs.
//!
//! `cargo run --release -p kernary-candle --example against_candle [FILTER]`. `RAYON_NUM_THREADS` limits both sides.
//! They take turns, a figure is the median of a side's calls, and every call makes its outputs and frees them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::Device::Cpu;
use candle_core::{D, Module, Tensor, Var};
use candle_nn::{Optimizer, loss, ops, rotary_emb};
use kernary_candle::optim::AdamWConfig;
use kernary_candle::{Attention, CrossEntropy, LayerNorm, RmsNorm, Rope};

const SHAPES: [[usize; 2]; 4] = [[1, 64], [8, 576], [300, 1536], [2048, 4096]];
const ROUNDS: usize = 5;
const TURN: Duration = Duration::from_millis(30);
const EPS: f32 = 1e-6;
const HEAD_WIDTH: usize = 64;

type Side = Box<dyn FnMut() -> candle_core::Result<()>>;
/// Gives kernary's side and candle's, on inputs of a shape.
type Prepare = fn(Inputs) -> Result<[Side; 2]>;

const PROBLEMS: &[(&str, bool, Prepare)] = &[
    ("rms_norm", false, rms_norm),
    ("rms_norm+bwd", true, rms_norm),
    ("layer_norm", false, layer_norm),
    ("layer_norm+bwd", true, layer_norm),
    ("softmax", false, softmax),
    ("softmax+bwd", true, softmax),
    ("swiglu", false, swiglu),
    ("swiglu+bwd", true, swiglu),
    ("rope", false, rope),
    ("rope+bwd", true, rope),
    ("cross_entropy", false, cross_entropy),
    ("cross_entropy+bwd", true, cross_entropy),
    ("attention", false, attention),
    ("attention+bwd", true, attention),
    ("adamw", true, adamw),
];

fn main() -> Result<()> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let problems = Vec::from_iter(PROBLEMS.iter().filter(|(name, ..)| name.contains(&filter)));
    ensure!(!problems.is_empty(), "no op has `{filter}` in its name");
    println!("{:18} {:>10} {:>12} {:>12} {:>8}", "op", "shape", "kernary, µs", "candle, µs", "speedup");
    for &(name, trains, prepare) in problems {
        for [rows, cols] in SHAPES {
            let [ours, theirs] = take_turns(prepare(Inputs { rows, cols, trains })?)?;
            let shape = format!("{rows}x{cols}");
            println!("{name:18} {shape:>10} {ours:12.1} {theirs:12.1} {:8.2}", theirs / ours);
        }
    }
    Ok(())
}

/// The median microseconds of each side.
fn take_turns(mut sides: [Side; 2]) -> Result<[f64; 2]> {
    let mut times = [vec![], vec![]];
    for _ in 0..ROUNDS {
        for (side, times) in sides.iter_mut().zip(&mut times) {
            let turn = Instant::now();
            while turn.elapsed() < TURN {
                let start = Instant::now();
                side()?;
                times.push(start.elapsed());
            }
        }
    }
    Ok(times.map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e6
    }))
}

#[derive(Clone, Copy)]
struct Inputs {
    rows: usize,
    cols: usize,
    /// Whether they get gradients. candle's fused ops have none, so it then runs their plain forms.
    trains: bool,
}

impl Inputs {
    fn random(self, shape: &[usize]) -> Result<Tensor> {
        let values = Tensor::rand(-2f32, 2.0, shape, &Cpu)?;
        Ok(if self.trains { Var::from_tensor(&values)?.into_inner() } else { values })
    }

    fn matrix(self) -> Result<Tensor> {
        self.random(&[self.rows, self.cols])
    }

    fn side(self, x: &Tensor, op: impl Fn(&Tensor) -> candle_core::Result<Tensor> + 'static) -> Side {
        let x = x.clone();
        Box::new(move || {
            let y = black_box(op(&x)?);
            if self.trains { y.backward().map(drop) } else { Ok(()) }
        })
    }
}

fn rms_norm(it: Inputs) -> Result<[Side; 2]> {
    let (x, weight) = (it.matrix()?, it.random(&[it.cols])?);
    let ours = RmsNorm::new().weight(weight.clone()).eps(EPS.into());
    let theirs = if it.trains { ops::rms_norm_slow } else { ops::rms_norm };
    Ok([it.side(&x, move |x| ours.forward(x)), it.side(&x, move |x| theirs(x, &weight, EPS))])
}

fn layer_norm(it: Inputs) -> Result<[Side; 2]> {
    let (x, weight, bias) = (it.matrix()?, it.random(&[it.cols])?, it.random(&[it.cols])?);
    let ours = LayerNorm::new().weight(weight.clone()).bias(bias.clone()).eps(EPS.into());
    let theirs = if it.trains { ops::layer_norm_slow } else { ops::layer_norm };
    Ok([it.side(&x, move |x| ours.forward(x)), it.side(&x, move |x| theirs(x, &weight, &bias, EPS))])
}

fn candle_softmax(it: Inputs, x: &Tensor) -> candle_core::Result<Tensor> {
    if it.trains { ops::softmax(x, D::Minus1) } else { ops::softmax_last_dim(x) }
}

fn softmax(it: Inputs) -> Result<[Side; 2]> {
    let x = it.matrix()?;
    Ok([it.side(&x, kernary_candle::softmax), it.side(&x, move |x| candle_softmax(it, x))])
}

fn swiglu(it: Inputs) -> Result<[Side; 2]> {
    let x = it.matrix()?;
    Ok([it.side(&x, kernary_candle::swiglu_halves), it.side(&x, ops::swiglu)])
}

/// A row is a position, with its heads.
fn rope(it: Inputs) -> Result<[Side; 2]> {
    let q = it.random(&[1, it.cols / HEAD_WIDTH, it.rows, HEAD_WIDTH])?;
    let angles = it.random(&[it.rows, HEAD_WIDTH / 2])?.detach();
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let ours = Rope::new(cos.clone(), sin.clone());
    let theirs = if it.trains { rotary_emb::rope_slow } else { rotary_emb::rope };
    Ok([it.side(&q, move |q| ours.forward(q)), it.side(&q, move |q| theirs(q, &cos, &sin))])
}

fn cross_entropy(it: Inputs) -> Result<[Side; 2]> {
    let labels = Tensor::from_iter((0..it.rows).map(|_| fastrand::u32(..it.cols as u32)), &Cpu)?;
    let (logits, same) = (it.matrix()?, labels.clone());
    Ok([
        it.side(&logits, move |logits| CrossEntropy::new().forward(logits, &labels)),
        it.side(&logits, move |logits| loss::cross_entropy(logits, &same)),
    ])
}

/// One head, with a query for each row and a key for each column.
fn attention(it: Inputs) -> Result<[Side; 2]> {
    let [q, k, v] = [it.rows, it.cols, it.cols].map(|len| it.random(&[1, 1, len, HEAD_WIDTH]));
    let (q, [k, v]) = (q?, [k?, v?]);
    let (same_k, same_v, scale) = (k.clone(), v.clone(), (HEAD_WIDTH as f64).powf(-0.5));
    Ok([
        it.side(&q, move |q| Attention::new().forward(q, &k, &v)),
        it.side(&q, move |q| candle_softmax(it, &(q * scale)?.matmul(&same_k.t()?)?)?.matmul(&same_v)),
    ])
}

fn adamw(it: Inputs) -> Result<[Side; 2]> {
    fn stepping<O: Optimizer + 'static>(it: Inputs, config: O::Config) -> Result<Side> {
        let param = Var::from_tensor(&it.matrix()?)?;
        let gradients = param.sqr()?.backward()?;
        let mut optimizer = O::new(vec![param], config)?;
        Ok(Box::new(move || optimizer.step(&gradients)))
    }
    Ok([
        stepping::<kernary_candle::optim::AdamW>(it, AdamWConfig::default())?,
        stepping::<candle_nn::AdamW>(it, Default::default())?,
    ])
}
