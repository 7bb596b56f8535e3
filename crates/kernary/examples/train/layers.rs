//! Layers with their backward passes. kernary has no autograd: each op has a second op for its gradient.
//!
//! A layer knows its parameter by its position in `params` and `grads`, since a sharded optimizer owns those.
//! `backward` takes the layer's input and its output's gradient, stores its parameter's gradient and returns
//! its input's. Results are allocated as needed, for clarity; a tuned loop would reuse them.

use fastrand::Rng;
use kernary::ops::{AddRmsNorm, AddRmsNormBackward, Embedding, EmbeddingBackward, Gemm, LinearCrossEntropy};
use kernary::{DType, Device, Fp6Weight, Output, Result, Tensor, View, ViewMut};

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
}

impl Table {
    pub fn new(init: &mut Init, width: usize) -> Result<Self> {
        Ok(Self { weight: init.param(&[256, width], |rng| 2.0 * rng.f32() - 1.0)? })
    }

    pub fn forward(&self, params: &[View], bytes: &Tensor) -> Result<Tensor> {
        bytes.device().eval(Embedding::new(params[self.weight], bytes, Output::NEW)).map(|[y]| y)
    }

    pub fn backward(&self, grads: &mut [ViewMut], bytes: &Tensor, dy: &Tensor) -> Result<()> {
        bytes.device().run(EmbeddingBackward::new(dy, bytes, grads[self.weight].view_mut()))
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
        let [y] = match &self.fp6 {
            Some(fp6) => x.device().eval(fp6.gemm(x, Output::NEW))?,
            None => x.device().eval(Gemm::new(x, params[self.weight].transpose(0, 1)?, Output::NEW))?,
        };
        Ok(y)
    }

    pub fn backward(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        x: &Tensor,
        dy: &Tensor,
    ) -> Result<Tensor> {
        x.device().run(Gemm::new(dy.transpose(0, 1)?, x, grads[self.weight].view_mut()))?;
        x.device().eval(Gemm::new(dy, params[self.weight], Output::NEW)).map(|[dx]| dx)
    }

    /// The forward pass, the mean cross-entropy and the backward pass of both, without keeping the logits.
    pub fn backward_from_loss(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let call = LinearCrossEntropy::new(x, params[self.weight], &batch.targets, Output::NEW)
            .divisor(&batch.divisor);
        x.device().eval(call.dx(Output::NEW).dweight(grads[self.weight].view_mut())).map(|[_loss, dx]| dx)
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
        let call = AddRmsNorm::new(branch, residual, Output::NEW, Output::NEW);
        let [sum, normed] = branch.device().eval(call.weight(params[self.gain]))?;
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
        let call =
            AddRmsNormBackward::new(&output.sum, dnormed, Output::NEW).dsum(dsum).weight(params[self.gain]);
        dsum.device().eval(call.dweight(grads[self.gain].view_mut())).map(|[dinput]| dinput)
    }
}
