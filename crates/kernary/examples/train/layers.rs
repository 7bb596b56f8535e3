//! Layers with their backward passes. kernary has no autograd: each op has a second op for its gradient.
//!
//! `backward` takes the layer's input and its output's gradient, stores its parameter's gradient and returns
//! its input's. Results are allocated as needed, for clarity; a tuned loop would reuse them.

use fastrand::Rng;
use kernary::ops::{AddRmsNorm, AddRmsNormBackward, Embedding, EmbeddingBackward, Gemm, LinearCrossEntropy};
use kernary::{DType, Device, Fp6Weight, Layout, Result, Tensor};

pub struct Param {
    pub value: Tensor,
    pub grad: Tensor,
}

impl Param {
    fn new(dev: &Device, shape: &[usize], mut init: impl FnMut() -> f32) -> Result<Self> {
        let data: Vec<_> = (0..shape.iter().product()).map(|_| init()).collect();
        let value = dev.upload(&data, shape)?;
        Ok(Self { grad: zeros_like(&value)?, value })
    }
}

pub fn zeros_like(tensor: &Tensor) -> Result<Tensor> {
    tensor.device().zeros(tensor.layout())
}

/// A vector for each byte value.
pub struct Table(pub Param);

impl Table {
    pub fn new(dev: &Device, width: usize, rng: &mut Rng) -> Result<Self> {
        Param::new(dev, &[256, width], || 2.0 * rng.f32() - 1.0).map(Self)
    }

    /// The vectors of each row of `bytes`, side by side.
    pub fn forward(&self, bytes: &Tensor) -> Result<Tensor> {
        let (dev, [rows, count, width]) = (bytes.device(), self.looked_up(bytes));
        let mut y = dev.zeros(Layout::new(DType::F32, &[rows, count * width])?)?;
        dev.run(Embedding::new(&self.0.value, bytes, y.view_mut().reshape(&[rows, count, width])?))?;
        Ok(y)
    }

    pub fn backward(&mut self, bytes: &Tensor, dy: &Tensor) -> Result<()> {
        let dy = dy.view().reshape(&self.looked_up(bytes))?;
        bytes.device().run(EmbeddingBackward::new(dy, bytes, &mut self.0.grad))
    }

    fn looked_up(&self, bytes: &Tensor) -> [usize; 3] {
        [bytes.shape()[0], bytes.shape()[1], self.0.value.shape()[1]]
    }
}

/// `y = x · weightᵀ`.
pub struct Linear {
    pub weight: Param,
    /// Stands in for `weight` in the forward pass, once set.
    fp6: Option<Fp6Weight>,
}

impl Linear {
    pub fn new(dev: &Device, inputs: usize, outputs: usize, rng: &mut Rng) -> Result<Self> {
        let weight =
            Param::new(dev, &[outputs, inputs], || (2.0 * rng.f32() - 1.0) / (inputs as f32).sqrt())?;
        Ok(Self { weight, fp6: None })
    }

    pub fn quantize(&mut self, format: DType) -> Result<()> {
        self.fp6 = Some(Fp6Weight::quantize(&self.weight.value, format)?);
        Ok(())
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (dev, weight) = (x.device(), &self.weight.value);
        let mut y = dev.zeros(Layout::new(DType::F32, &[x.shape()[0], weight.shape()[0]])?)?;
        match &self.fp6 {
            Some(fp6) => dev.run(fp6.gemm(x, &mut y))?,
            None => dev.run(Gemm::new(x, weight.view().transpose(0, 1)?, &mut y))?,
        }
        Ok(y)
    }

    pub fn backward(&mut self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let (dev, mut dx) = (x.device(), zeros_like(x)?);
        dev.run(Gemm::new(dy.view().transpose(0, 1)?, x, &mut self.weight.grad))?;
        dev.run(Gemm::new(dy, &self.weight.value, &mut dx))?;
        Ok(dx)
    }

    /// The forward pass, the mean cross-entropy and the backward pass of both, without keeping the logits.
    pub fn backward_from_loss(&mut self, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (dev, mut dx) = (x.device(), zeros_like(x)?);
        let mut loss = dev.zeros(Layout::new(DType::F32, &[])?)?;
        let call = LinearCrossEntropy::new(x, &self.weight.value, labels, &mut loss);
        dev.run(call.dx(&mut dx).dweight(&mut self.weight.grad))?;
        Ok(dx)
    }
}

/// The residual stream at one depth, and its norm.
pub struct Stream {
    pub sum: Tensor,
    pub normed: Tensor,
}

/// Adds a branch to the residual stream, then takes the RMSNorm with a gain for each column.
pub struct AddNorm(pub Param);

impl AddNorm {
    pub fn new(dev: &Device, width: usize) -> Result<Self> {
        Param::new(dev, &[width], || 1.0).map(Self)
    }

    pub fn forward(&self, branch: &Tensor, residual: &Tensor) -> Result<Stream> {
        let (mut sum, mut normed) = (zeros_like(branch)?, zeros_like(branch)?);
        branch
            .device()
            .run(AddRmsNorm::new(branch, residual, &mut sum, &mut normed).weight(&self.0.value))?;
        Ok(Stream { sum, normed })
    }

    /// Takes the output instead of the inputs. The branch and the residual have the same gradient.
    pub fn backward(&mut self, output: &Stream, dsum: &Tensor, dnormed: &Tensor) -> Result<Tensor> {
        let mut dinput = zeros_like(dsum)?;
        let call = AddRmsNormBackward::new(&output.sum, dnormed, &mut dinput).dsum(dsum);
        dsum.device().run(call.weight(&self.0.value).dweight(&mut self.0.grad))?;
        Ok(dinput)
    }
}
