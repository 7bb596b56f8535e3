//! A linear layer with FP6 weights.

use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor};
use kernary::checkpoint::Checkpoint;
use kernary::ops::{fp6_gemm, fp6_pack, fp6_quantize};
use kernary::{ActivationScheme, DType, Fp6Scheme, Fp6Weight, Layout};

use crate::bridge::{Arg, Backend, Resident, invalid, record};
use crate::checkpoint::load_tensor;

/// A linear layer for inference, whose weight takes six bits a value. See [`kernary::Fp6Weight`].
///
/// Clones share the weight. Making one, and dropping the last clone, waits for the device. The
/// [crate](crate#fp6) has an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fp6Linear {
    weight: Arc<Resident<Fp6Weight>>,
    bias: Option<Tensor>,
    activations: ActivationScheme,
}

impl Fp6Linear {
    /// Rounds `weight`, `[N, K]` as in `candle_nn::Linear`, by an [`Fp6Scheme`] or to a bare format.
    pub fn quantize(weight: &Tensor, scheme: impl Into<Fp6Scheme>) -> Result<Self> {
        let backend = Backend::of(fp6_quantize::OP.name(), weight.device())?;
        let weight = weight.detach().contiguous()?;
        Resident::new(backend, &[Arg::new("weight", &weight)], |_, views| {
            Fp6Weight::quantize(views[0], scheme)
        })
        .map(Self::of)
    }

    /// The layer of `codes`, `[N, K]` of u8 with one code of `format` in each, and `scales`: `[N]` of floats,
    /// or block scales, `[N, ⌈K / 32⌉]` of u8.
    pub fn from_codes(codes: &Tensor, scales: &Tensor, format: DType) -> Result<Self> {
        let op = fp6_pack::OP.name();
        if codes.dtype() != candle_core::DType::U8 {
            return Err(invalid(op, format!("`codes` is {}, but must be u8", codes.dtype().as_str())));
        }
        if !DType::FP6.contains(&format) {
            return Err(invalid(op, format!("`format` is {format}, but must be e3m2 or e2m3")));
        }
        let (backend, codes) = (Backend::of(op, codes.device())?, codes.contiguous()?);
        Resident::new(backend, &[Arg::new("codes", &codes), Arg::new("scales", scales)], |_, views| {
            Fp6Weight::from_codes(views[0].reinterpret(0, Layout::new(format, codes.dims())?)?, views[1])
        })
        .map(Self::of)
    }

    /// The layer named `layer`, such as `model.layers.0.mlp.up_proj`, with its bias if the checkpoint has one. It
    /// rounds its input as the checkpoint's config asks.
    pub fn load(checkpoint: &Checkpoint, layer: &str, device: &Device) -> Result<Self> {
        let name = |part| if layer.is_empty() { String::from(part) } else { format!("{layer}.{part}") };
        let backend = Backend::of(fp6_pack::OP.name(), device)?;
        let weight = Resident::new(backend, &[], |device, _| checkpoint.fp6_weight(device, &name("weight")))?;
        // f32 goes with any input.
        let bias = checkpoint
            .entry(&name("bias"))
            .map(|bias| load_tensor(checkpoint, bias, device)?.to_dtype(candle_core::DType::F32));
        Ok(Self { bias: bias.transpose()?, ..Self::of(weight) })
    }

    fn of(weight: Resident<Fp6Weight>) -> Self {
        let activations = weight.host().activations();
        Self { weight: Arc::new(weight.for_op(fp6_gemm::OP.name())), bias: None, activations }
    }

    /// A bias for each of the `N` outputs, in the input's dtype or f32.
    pub fn bias(self, bias: Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The same layer, which rounds its input in this way.
    pub fn with_activations(self, activations: ActivationScheme) -> Self {
        Self { activations, ..self }
    }

    /// How it rounds its input. Codes and scales do not tell.
    pub fn activations(&self) -> ActivationScheme {
        self.activations
    }

    /// The codes and scales that [`from_codes`](Self::from_codes) takes, on the CPU. This is the form to save.
    pub fn to_codes(&self) -> Result<(Tensor, Tensor)> {
        let (packed, scales) = (self.weight.host().packed(), self.weight.host().scales());
        let (codes, scales) = self.weight.inspect(|weight| {
            let device = packed.device();
            let scales = match weight.has_block_scales() {
                true => Tensor::from_vec(device.download::<u8>(scales)?, scales.shape(), &Device::Cpu),
                false => Tensor::from_vec(device.download::<f32>(scales)?, scales.shape(), &Device::Cpu),
            };
            Ok((device.download::<u8>(&weight.codes()?)?, scales))
        })?;
        Ok((Tensor::from_vec(codes, packed.shape(), &Device::Cpu)?, scales?))
    }
}

impl Module for Fp6Linear {
    /// `x` is `[.., K]` of f32, f16 or bf16. A backward pass through the result is an error.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (op, backend) = (fp6_gemm::OP.name(), self.weight.backend());
        let leading = x.dims().split_last().map_or(&[][..], |(_, leading)| leading);
        let y = backend.output([leading, &self.weight.host().packed().shape()[..1]].concat(), x.dtype())?;

        let mut reads = vec![Arg::new("x", x)];
        reads.extend(self.bias.as_ref().map(|bias| Arg::new("bias", bias)));
        self.weight.run(&reads, &[Arg::new("y", &y)], |weight, reads, mut writes| {
            let gemm = self.activations.apply(weight.gemm(reads[0], writes.remove(0)));
            let gemm = reads[1..].iter().fold(gemm, |gemm, &bias| gemm.bias(bias));
            Ok(vec![reads[0].device().plan(gemm)?])
        })?;
        record(backend.clone(), y, (x, self.bias.as_ref(), None), move |_, _, _| {
            Err(invalid(op, "there is no backward pass; detach the layer's result to train what follows it"))
        })
    }
}
