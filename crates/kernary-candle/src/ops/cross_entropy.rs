//! Cross-entropy.

use candle_core::{DType, Result, Tensor};
use kernary::backend::OpDef;
use kernary::ops::cross_entropy::{DLOGITS, DLOSS, LOGITS, LOSS, OP};
use kernary::ops::{Reduction, families};

use crate::bridge::{Backend, Launch, record, require_constant};

/// Cross-entropy from logits, and its options. See [`kernary::ops::CrossEntropy`].
///
/// ```
/// use candle_core::{Device::Cpu, Tensor};
///
/// let (logits, labels) = (Tensor::new(&[[0f32, 0.], [5., 1.]], &Cpu)?, Tensor::new(&[1i64, -100], &Cpu)?);
/// let loss = kernary_candle::CrossEntropy::new().forward(&logits, &labels)?;
/// assert!((loss.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    reduction: Reduction,
    ignore_index: Option<i64>,
    class_weight: Option<Tensor>,
    divisor: Option<Tensor>,
    label_smoothing: Option<f64>,
    z_loss: Option<f64>,
    softcap: Option<f64>,
    logit_scale: Option<f64>,
}

impl CrossEntropy {
    /// The mean over the rows whose label is not −100.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How the rows' losses are combined.
        reduction: Reduction,
        /// The label of rows with no loss and no gradient.
        ignore_index: i64,
        /// A weight for each class, in the logits' dtype or f32. It gets no gradient.
        class_weight: Tensor,
        /// One f32 that the mean divides by, such as the kept tokens of all accumulated batches. It gets no gradient.
        divisor: Tensor,
        /// The share of the target that is spread over all classes.
        label_smoothing: f64,
        /// The weight of the squared log-sum-exp.
        z_loss: f64,
        /// Squashes the scaled logits into `±softcap` with tanh.
        softcap: f64,
        /// Multiplies the logits first.
        logit_scale: f64,
    }

    /// The f32 loss of `logits`, `[.., V]`, for `labels`, `[..]` of u32, i32 or i64.
    pub fn forward(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let backend = Backend::of(OP.name(), logits.device())?;
        let loss = self.launch(&OP, labels)?.input(LOGITS, logits).result(&backend, LOSS)?;

        let (options, saved, labels) = (self.clone(), logits.clone(), labels.clone());
        record(backend, loss, (logits, None, None), move |backend, _, dloss| {
            let launch = options.launch(&OP, &labels)?.input(LOGITS, &saved).input(DLOSS, dloss);
            launch.gradients(backend, &[(DLOGITS, Some(&saved))])
        })
    }

    /// Either cross-entropy, with the labels and these options.
    pub(super) fn launch<'t>(&'t self, op: &'static OpDef, labels: &'t Tensor) -> Result<Launch<'t>> {
        let slots = families::Loss::of(op);
        require_constant(op.name(), slots.class_weight, self.class_weight.as_ref())?;
        require_constant(op.name(), slots.divisor, self.divisor.as_ref())?;
        // The kernel reads a u32 label as an i32.
        let ignore_index = self.ignore_index.map(|index| match u32::try_from(index) {
            Ok(index) if labels.dtype() == DType::U32 => index.cast_signed().into(),
            _ => index,
        });
        Ok((Launch::new(op).input(slots.labels, labels))
            .input(slots.class_weight, self.class_weight.as_ref())
            .input(slots.divisor, self.divisor.as_ref())
            .integer(slots.reduction, self.reduction as i64)
            .integer(slots.ignore_index, ignore_index)
            .scalar(slots.label_smoothing, self.label_smoothing)
            .scalar(slots.z_loss, self.z_loss)
            .scalar(slots.softcap, self.softcap)
            .scalar(slots.logit_scale, self.logit_scale))
    }
}
