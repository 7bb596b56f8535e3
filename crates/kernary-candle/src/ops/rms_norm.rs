//! RMSNorm.

use candle_core::{Module, Result, Tensor};
use kernary::backend::OpDef;
use kernary::ops::{Casting, families, rms_norm as forward, rms_norm_backward as backward};

use crate::bridge::{Backend, Launch, record};

/// RMSNorm over the last dimension, with gradients for the input and the weight. See [`kernary::ops::RmsNorm`].
///
/// ```
/// use candle_core::{Device::Cpu, Module, Tensor};
///
/// let norm = kernary_candle::RmsNorm::new().weight(Tensor::new(&[1f32, 3.], &Cpu)?).eps(0.0);
/// assert_eq!(norm.forward(&Tensor::new(&[2f32, -2.], &Cpu)?)?.to_vec1::<f32>()?, [1., -3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RmsNorm {
    weight: Option<Tensor>,
    eps: Option<f64>,
    offset: Option<f64>,
    casting: Casting,
}

impl RmsNorm {
    /// A norm with no weight.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// A gain for each column, in the input's dtype or f32.
        weight: Tensor,
        /// Added to the mean square; 1e-6 by default.
        eps: f64,
        /// Added to the weight, as Gemma adds 1.
        offset: f64,
        /// Where a 16-bit result is rounded.
        casting: Casting,
    }

    /// What both passes take.
    fn launch<'t>(&'t self, op: &'static OpDef, x: &'t Tensor) -> Launch<'t> {
        let slots = families::Norm::of(op);
        (Launch::new(op).input(slots.x, x).input(slots.weight, self.weight.as_ref()))
            .scalar(slots.eps, self.eps)
            .scalar(slots.offset, self.offset)
            .integer(slots.casting, self.casting as i64)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let backend = Backend::of(forward::OP.name(), x.device())?;
        let y = self.launch(&forward::OP, x).result(&backend, forward::Y)?;

        let (norm, saved) = (self.clone(), x.clone());
        record(backend, y, (x, self.weight.as_ref(), None), move |backend, _, dy| {
            (norm.launch(&backward::OP, &saved).input(backward::DY, dy)).gradients(
                backend,
                &[(backward::DX, Some(&saved)), (backward::DWEIGHT, norm.weight.as_ref())],
            )
        })
    }
}
