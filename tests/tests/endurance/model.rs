//! A small model and the things that a program does with one.

use std::fs;
use std::path::Path;

use kernary::DType::{self, Bf16, E3m2, F32};
use kernary::ops::{CopyInto, Embedding, EmbeddingBackward, LinearCrossEntropy, RmsNorm, RmsNormBackward};
use kernary::optim::{AdamWConfig, Config, LambConfig, Optimizer};
use kernary::{Device, Element, Error, Fp6Weight, Layout, Result, Tensor, bf16};

const VOCABULARY: usize = 24;
const WIDTH: usize = 64;

/// Two groups that clip, so that a step is several launches.
pub fn lamb_groups() -> [LambConfig; 2] {
    [0.1, 0.02].map(|lr| LambConfig::apex().lr(lr).max_grad_norm(Some(1.0)))
}

pub fn adamw_groups() -> [AdamWConfig; 2] {
    [0.1, 0.02].map(|lr| AdamWConfig::default().lr(lr).max_grad_norm(Some(1.0)))
}

pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    device.zeros(Layout::new(dtype, shape)?)
}

fn noise<T: Element>(device: &Device, seed: u64, shape: &[usize], round: fn(f32) -> T) -> Result<Tensor> {
    let (mut random, len) = (fastrand::Rng::with_seed(seed), shape.iter().product());
    device.upload(&Vec::from_iter((0..len).map(|_| round(random.f32() - 0.5))), shape)
}

/// Waits for the device, so it can return a fault.
fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let as_bytes = Layout::new(DType::U8, &[tensor.layout().span_bytes()])?;
    tensor.device().download(tensor.view().reinterpret(0, as_bytes)?)
}

pub struct Model<C> {
    device: Device,
    seed: u64,
    /// An embedding table, a norm's weight, an output layer, and a bf16 vector, which needs a master weight.
    params: [Tensor; 4],
    pub optimizer: Optimizer<C>,
}

impl<C: Config> Model<C> {
    pub fn new(device: &Device, seed: u64, groups: &[C]) -> Result<Self> {
        let floats = |salt, shape: &[usize]| noise(device, 4 * seed + salt, shape, |value| value);
        let params = [
            floats(0, &[VOCABULARY, WIDTH])?,
            floats(1, &[WIDTH])?,
            floats(2, &[VOCABULARY, WIDTH])?,
            noise(device, 4 * seed + 3, &[WIDTH], bf16::from_f32)?,
        ];
        let optimizer = Optimizer::with_groups(device, params.iter().zip([0, 1, 0, 1]), groups)?;
        Ok(Self { device: device.clone(), seed, params, optimizer })
    }

    /// Allocates its activations and gradients anew, and never waits.
    pub fn step(&mut self, tokens: usize) -> Result<()> {
        let (device, [table, weight, head, _]) = (&self.device, &self.params);
        let text =
            Vec::from_iter((0..=tokens).map(|at| ((at * at + self.seed as usize) % VOCABULARY) as i32));
        let (inputs, labels) =
            (device.upload(&text[..tokens], &[tokens])?, device.upload(&text[1..], &[tokens])?);
        let activation = || zeros(device, F32, &[tokens, WIDTH]);
        let gradient = |param: &Tensor| device.zeros(param.layout());

        let mut x = activation()?;
        device.run(Embedding::new(table, &inputs, &mut x))?;
        let mut y = activation()?;
        device.run(RmsNorm::new(&x, &mut y).weight(weight))?;
        let (mut loss, mut dy, mut dhead) = (zeros(device, F32, &[])?, activation()?, gradient(head)?);
        device.run(LinearCrossEntropy::new(&y, head, &labels, &mut loss).dx(&mut dy).dweight(&mut dhead))?;
        let (mut dx, mut dweight) = (activation()?, gradient(weight)?);
        device.run(RmsNormBackward::new(&x, &dy, &mut dx).weight(weight).dweight(&mut dweight))?;
        let mut dtable = gradient(table)?;
        device.run(EmbeddingBackward::new(&dx, &inputs, &mut dtable))?;
        let mut dvector = zeros(device, Bf16, &[WIDTH])?;
        device.run(CopyInto::new(&dweight, &mut dvector))?;
        self.optimizer.step(&mut self.params, [&dtable, &dweight, &dhead, &dvector])
    }

    /// The output layer in FP6, applied to the bf16 vector. It waits.
    pub fn quantized_logits(&self) -> Result<Vec<u8>> {
        let [_, _, head, vector] = &self.params;
        let (weight, mut logits) =
            (Fp6Weight::quantize(head, E3m2)?, zeros(&self.device, Bf16, &[1, VOCABULARY])?);
        self.device.run(weight.gemm(vector.view().reshape(&[1, WIDTH])?, &mut logits))?;
        bytes_of(&logits)
    }

    /// The parameters, moments, master weights and step counts, by way of `file`. It waits, and allocates nothing.
    pub fn state(&self, file: &Path) -> Result<Vec<u8>> {
        self.optimizer.save(file)?;
        let mut state = fs::read(file).map_err(|error| Error::file(file, error))?;
        for param in &self.params {
            state.extend(bytes_of(param)?);
        }
        Ok(state)
    }
}
