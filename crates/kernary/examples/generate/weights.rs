//! Loading weights, in 16 bits or FP6.

use anyhow::{Context, Result, ensure};
use kernary::checkpoint::Checkpoint;
use kernary::ops::{CopyInto, Linear};
use kernary::{Call, DType, Device, Fp6Scheme, Fp6Weight, Layout, Output, Tensor, View, ViewMut, bf16};

/// Where tensors come from. With no checkpoint they are noise, which takes as long to multiply.
pub struct Loader {
    pub dev: Device,
    pub checkpoint: Option<Checkpoint>,
    /// That of the activations, and of every tensor that is not in FP6.
    pub dtype: DType,
    pub rounds_activations: bool,
}

/// One linear layer, or several that share an input.
pub struct Projection {
    weight: Weight,
    bias: Option<Tensor>,
}

enum Weight {
    Float(Tensor),
    Fp6 { weight: Fp6Weight, rounds_activations: bool },
}

impl Projection {
    pub fn call<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a> {
        match &self.weight {
            Weight::Float(weight) => self.bias.iter().fold(Linear::new(x, weight, y), Linear::bias).into(),
            Weight::Fp6 { weight, rounds_activations } => {
                let product = weight.gemm(x, y).round_activations(*rounds_activations);
                self.bias.iter().fold(product, |product, bias| product.bias(bias)).into()
            }
        }
    }

    pub fn float_weight(&self) -> Option<&Tensor> {
        if let Weight::Float(weight) = &self.weight { Some(weight) } else { None }
    }
}

impl Loader {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let stored = match &self.checkpoint {
            Some(checkpoint) => checkpoint.tensor(&self.dev, name)?,
            None => self.noise(shape)?,
        };
        ensure!(
            stored.shape() == shape,
            "`{name}` has shape {:?}, but config.json needs {shape:?}",
            stored.shape()
        );
        if stored.dtype() == self.dtype { Ok(stored) } else { self.stack(&[stored], self.dtype) }
    }

    /// The layers with these names and numbers of outputs, as one. Float weights are rounded to FP6 if it `quantizes`.
    pub fn projection(
        &self,
        layers: &[(String, usize)],
        inputs: usize,
        quantizes: bool,
    ) -> Result<Projection> {
        let entry = |name: &str| self.checkpoint.as_ref()?.entry(name);
        let each = |suffix: &str, shape: &[usize]| {
            let tensors = layers
                .iter()
                .map(|(name, rows)| self.tensor(&format!("{name}.{suffix}"), &[&[*rows], shape].concat()));
            self.stack(&tensors.collect::<Result<Vec<_>>>()?, self.dtype)
        };
        let fp6 = |weight| Weight::Fp6 { weight, rounds_activations: self.rounds_activations };
        let scheme = |(name, _): &(String, usize)| {
            let entry = entry(&format!("{name}.weight"))?;
            Some((entry.fp6_format()?, entry.activations()))
        };
        let formats = Vec::from_iter(layers.iter().map(scheme));
        ensure!(
            formats.iter().all(|format| *format == formats[0]),
            "{layers:?} must all be in one format, but are in {formats:?}"
        );
        let weight = match self.checkpoint.as_ref().zip(formats[0]) {
            Some((checkpoint, (format, activations))) => {
                let stored =
                    layers.iter().map(|(name, _)| checkpoint.codes(&self.dev, &format!("{name}.weight")));
                let (codes, scales): (Vec<_>, Vec<_>) = stored.collect::<Result<_, _>>()?;
                let (codes, scales) = (self.stack(&codes, format)?, self.stack(&scales, scales[0].dtype())?);
                fp6(Fp6Weight::from_codes(&codes, &scales)?.with_activations(activations))
            }
            None if quantizes => fp6(Fp6Weight::quantize(&each("weight", &[inputs])?, Fp6Scheme::default())?),
            None => Weight::Float(each("weight", &[inputs])?),
        };
        let bias = entry(&format!("{}.bias", layers[0].0)).map(|_| each("bias", &[]));
        Ok(Projection { weight, bias: bias.transpose()? })
    }

    /// One after another along the first dimension.
    fn stack(&self, parts: &[Tensor], dtype: DType) -> Result<Tensor> {
        let (_, rest) = parts[0].shape().split_first().context("a weight has no dimensions")?;
        let rows = parts.iter().map(|part| part.shape()[0]).sum();
        let (mut whole, mut start) = (self.dev.zeros(Layout::new(dtype, &[&[rows], rest].concat())?)?, 0);
        for part in parts {
            self.dev.run(CopyInto::new(part, whole.view_mut().narrow(0, start, part.shape()[0])?))?;
            start += part.shape()[0];
        }
        Ok(whole)
    }

    /// Each row is the same run of random numbers, from one place further on.
    fn noise(&self, shape: &[usize]) -> Result<Tensor> {
        let (len, spread) = (shape.iter().sum(), if shape.len() == 1 { 2.0 } else { 0.07 });
        let run = self.dev.upload(
            &Vec::from_iter((0..len).map(|_| bf16::from_f32((fastrand::f32() - 0.5) * spread))),
            &[len],
        )?;
        let rows = run.view().reinterpret(0, Layout::strided(DType::Bf16, shape, &vec![1; shape.len()])?)?;
        let [noise] = self.dev.eval(CopyInto::new(rows, Output::NEW))?;
        Ok(noise)
    }
}
