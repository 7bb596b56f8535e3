//! Layers with their backward passes. kernary has no autograd: each op has a second op for its gradient.
//!
//! A layer knows its parameter by its position in `params` and `grads`, since a sharded optimizer owns those.
//! `backward` takes the layer's input and its output's gradient, stores its parameter's gradient and returns
//! its input's. Results are allocated as needed, for clarity; a tuned loop would reuse them.

use fastrand::Rng;
use kernary::ops::{AddRmsNorm, AddRmsNormBackward, Embedding, EmbeddingBackward, Gemm, LinearCrossEntropy};
use kernary::{DType, Device, Fp6Weight, Layout, Result, Tensor, View, ViewMut};

use crate::corpus::Batch;

/// Makes the parameters, in the order of their positions.
pub struct Init<'a> {
    pub dev: &'a Device,
    pub rng: &'a mut Rng,
    pub params: Vec<Tensor>,
}

impl Init<'_> {
    fn param(&mut self, shape: &[usize], value: impl Fn(&mut Rng) -> f32) -> Result<usize> {
        let data: Vec<_> = (0..shape.iter().product()).map(|_| value(self.rng)).collect();
        self.params.push(self.dev.upload(&data, shape)?);
        Ok(self.params.len() - 1)
    }
}

pub fn zeros_like(tensor: &Tensor) -> Result<Tensor> {
    tensor.device().zeros(tensor.layout())
}

/// A vector for each byte value.
pub struct Table {
    weight: usize,
    width: usize,
}

impl Table {
    pub fn new(init: &mut Init, width: usize) -> Result<Self> {
        Ok(Self { weight: init.param(&[256, width], |rng| 2.0 * rng.f32() - 1.0)?, width })
    }

    /// The vectors of each row of `bytes`, side by side.
    pub fn forward(&self, params: &[View], bytes: &Tensor) -> Result<Tensor> {
        let (dev, [rows, count, width]) = (bytes.device(), self.looked_up(bytes));
        let mut y = dev.zeros(Layout::new(DType::F32, &[rows, count * width])?)?;
        dev.run(Embedding::new(params[self.weight], bytes, y.view_mut().reshape(&[rows, count, width])?))?;
        Ok(y)
    }

    pub fn backward(&self, grads: &mut [ViewMut], bytes: &Tensor, dy: &Tensor) -> Result<()> {
        let dy = dy.view().reshape(&self.looked_up(bytes))?;
        bytes.device().run(EmbeddingBackward::new(dy, bytes, grads[self.weight].view_mut()))
    }

    fn looked_up(&self, bytes: &Tensor) -> [usize; 3] {
        [bytes.shape()[0], bytes.shape()[1], self.width]
    }
}

/// `y = x · weightᵀ`.
pub struct Linear {
    weight: usize,
    /// Stands in for `weight` in the forward pass, once set.
    fp6: Option<Fp6Weight>,
}

impl Linear {
    pub fn new(init: &mut Init, inputs: usize, outputs: usize) -> Result<Self> {
        let weight =
            init.param(&[outputs, inputs], |rng| (2.0 * rng.f32() - 1.0) / (inputs as f32).sqrt())?;
        Ok(Self { weight, fp6: None })
    }

    pub fn quantize(&mut self, params: &[View], format: DType) -> Result<()> {
        self.fp6 = Some(Fp6Weight::quantize(params[self.weight], format)?);
        Ok(())
    }

    pub fn forward(&self, params: &[View], x: &Tensor) -> Result<Tensor> {
        let (dev, weight) = (x.device(), params[self.weight]);
        let mut y = dev.zeros(Layout::new(DType::F32, &[x.shape()[0], weight.layout().shape()[0]])?)?;
        match &self.fp6 {
            Some(fp6) => dev.run(fp6.gemm(x, &mut y))?,
            None => dev.run(Gemm::new(x, weight.transpose(0, 1)?, &mut y))?,
        }
        Ok(y)
    }

    pub fn backward(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        x: &Tensor,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let (dev, mut dx) = (x.device(), zeros_like(x)?);
        dev.run(Gemm::new(dy.view().transpose(0, 1)?, x, grads[self.weight].view_mut()))?;
        dev.run(Gemm::new(dy, params[self.weight], &mut dx))?;
        Ok(dx)
    }

    /// The forward pass, the mean cross-entropy and the backward pass of both, without keeping the logits.
    pub fn backward_from_loss(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let (dev, mut dx) = (x.device(), zeros_like(x)?);
        let mut loss = dev.zeros(Layout::new(DType::F32, &[])?)?;
        let call = LinearCrossEntropy::new(x, params[self.weight], &batch.targets, &mut loss)
            .divisor(&batch.divisor);
        dev.run(call.dx(&mut dx).dweight(grads[self.weight].view_mut()))?;
        Ok(dx)
    }
}

/// The residual stream at one depth, and its norm.
pub struct Stream {
    pub sum: Tensor,
    pub normed: Tensor,
}

/// Adds a branch to the residual stream, then takes the RMSNorm with a gain for each column.
pub struct AddNorm {
    gain: usize,
}

impl AddNorm {
    pub fn new(init: &mut Init, width: usize) -> Result<Self> {
        Ok(Self { gain: init.param(&[width], |_| 1.0)? })
    }

    pub fn forward(&self, params: &[View], branch: &Tensor, residual: &Tensor) -> Result<Stream> {
        let (mut sum, mut normed) = (zeros_like(branch)?, zeros_like(branch)?);
        branch
            .device()
            .run(AddRmsNorm::new(branch, residual, &mut sum, &mut normed).weight(params[self.gain]))?;
        Ok(Stream { sum, normed })
    }

    /// Takes the output instead of the inputs. The branch and the residual have the same gradient.
    pub fn backward(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        output: &Stream,
        dsum: &Tensor,
        dnormed: &Tensor,
    ) -> Result<Tensor> {
        let mut dinput = zeros_like(dsum)?;
        let call = AddRmsNormBackward::new(&output.sum, dnormed, &mut dinput).dsum(dsum);
        dsum.device().run(call.weight(params[self.gain]).dweight(grads[self.gain].view_mut()))?;
        Ok(dinput)
    }
}
