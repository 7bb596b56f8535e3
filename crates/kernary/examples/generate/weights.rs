//! Loading weights, in 16 bits or FP6.

use anyhow::{Context, Result, ensure};
use kernary::checkpoint::Checkpoint;
use kernary::ops::{CopyInto, Linear};
use kernary::{
    ActivationScheme, Call, DType, Device, Fp6Scheme, Fp6Weight, Layout, Output, Tensor, View, ViewMut, bf16,
};

use crate::model::Queue;

/// Where tensors come from. With no checkpoint they are noise, which takes as long to multiply.
pub struct Loader {
    pub dev: Device,
    pub checkpoint: Option<Checkpoint>,
    /// That of the activations, and of every tensor that is not in FP6.
    pub dtype: DType,
    pub rounds_activations: bool,
}

/// One linear layer, or several that share an input. Neighbours in one format are joined.
pub struct Projection(Vec<Joined>);

struct Joined {
    outputs: usize,
    weight: Weight,
    bias: Option<Tensor>,
}

enum Weight {
    Float(Tensor),
    Fp6 { weight: Fp6Weight, rounds_activations: bool },
}

impl Projection {
    pub fn apply(&self, x: View<'_>, mut y: ViewMut<'_>, queue: Queue<'_>) -> Result<()> {
        let mut start = 0;
        for layer in &self.0 {
            queue(layer.call(x, y.view_mut().narrow(1, start, layer.outputs)?))?;
            start += layer.outputs;
        }
        Ok(())
    }

    pub fn float_weight(&self) -> Option<&Tensor> {
        if let [Joined { weight: Weight::Float(weight), .. }] = &*self.0 { Some(weight) } else { None }
    }
}

impl Joined {
    fn call<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a> {
        match &self.weight {
            Weight::Float(weight) => self.bias.iter().fold(Linear::new(x, weight, y), Linear::bias).into(),
            Weight::Fp6 { weight, rounds_activations } => {
                let product = weight.gemm(x, y).round_activations(*rounds_activations);
                self.bias.iter().fold(product, |product, bias| product.bias(bias)).into()
            }
        }
    }
}

impl Loader {
    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.entry(name).is_some())
    }

    /// That of a layer that is stored in FP6.
    fn scheme(&self, layer: &str) -> Option<(DType, ActivationScheme)> {
        let entry = self.checkpoint.as_ref()?.entry(&format!("{layer}.weight"))?;
        Some((entry.fp6_format()?, entry.activations()))
    }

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

    /// The layers with these names and numbers of outputs. Float weights are rounded to FP6 if it `quantizes`.
    pub fn projection(
        &self,
        layers: &[(String, usize)],
        inputs: usize,
        quantizes: bool,
    ) -> Result<Projection> {
        for (name, _) in layers {
            ensure!(
                !self.has(&format!("{name}.codes")),
                "`{name}` is stored as a state dict's codes, but must be a weight; `save_pretrained` writes FP6 \
                 weights only with block scales and a multiple of 32 inputs"
            );
        }
        let runs = layers.chunk_by(|a, b| self.scheme(&a.0) == self.scheme(&b.0));
        runs.map(|run| self.join(run, inputs, quantizes)).collect::<Result<_>>().map(Projection)
    }

    fn join(&self, layers: &[(String, usize)], inputs: usize, quantizes: bool) -> Result<Joined> {
        let each = |suffix: &str, shape: &[usize]| {
            let tensors = layers
                .iter()
                .map(|(name, rows)| self.tensor(&format!("{name}.{suffix}"), &[&[*rows], shape].concat()));
            self.stack(&tensors.collect::<Result<Vec<_>>>()?, self.dtype)
        };
        let fp6 = |weight| Weight::Fp6 { weight, rounds_activations: self.rounds_activations };
        let weight = match self.checkpoint.as_ref().zip(self.scheme(&layers[0].0)) {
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
        let bias = self.has(&format!("{}.bias", layers[0].0)).then(|| each("bias", &[]));
        Ok(Joined { outputs: layers.iter().map(|layer| layer.1).sum(), weight, bias: bias.transpose()? })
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
