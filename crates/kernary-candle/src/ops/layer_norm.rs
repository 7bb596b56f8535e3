//! LayerNorm.

use candle_core::{Module, Result, Tensor};
use kernary::ops::{layer_norm as forward, layer_norm_backward as backward};

use crate::bridge::{Backend, Launch, record};

/// LayerNorm over the last dimension, with gradients for the input, the weight and the bias. See
/// [`kernary::ops::LayerNorm`].
///
/// ```
/// use candle_core::{Device::Cpu, Module, Tensor};
///
/// let norm = kernary_candle::LayerNorm::new().bias(Tensor::new(&[10f32, 10.], &Cpu)?).eps(0.0);
/// assert_eq!(norm.forward(&Tensor::new(&[1f32, 3.], &Cpu)?)?.to_vec1::<f32>()?, [9., 11.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LayerNorm {
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    eps: Option<f64>,
}

impl LayerNorm {
    /// A norm with no weight or bias.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// A gain for each column, in the input's dtype or f32.
        weight: Tensor,
        /// A shift for each column, in the input's dtype or f32.
        bias: Tensor,
        /// Added to the variance; 1e-5 by default.
        eps: f64,
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        let backend = Backend::of(forward::OP.name(), x.device())?;
        let y = (Launch::new(&forward::OP).input(forward::X, x).input(forward::WEIGHT, weight))
            .input(forward::BIAS, bias)
            .scalar(forward::EPS, self.eps)
            .result(&backend, forward::Y)?;

        let (norm, saved) = (self.clone(), x.clone());
        record(backend, y, (x, weight, bias), move |backend, _, dy| {
            let (weight, bias) = (norm.weight.as_ref(), norm.bias.as_ref());
            let inputs = [(backward::DX, Some(&saved)), (backward::DWEIGHT, weight), (backward::DBIAS, bias)];
            (Launch::new(&backward::OP).input(backward::X, &saved).input(backward::DY, dy))
                .input(backward::WEIGHT, weight)
                .scalar(backward::EPS, norm.eps)
                .gradients(backend, &inputs)
        })
    }
}
