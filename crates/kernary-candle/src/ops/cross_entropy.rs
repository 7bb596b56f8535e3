//! Cross-entropy.

use candle_core::{DType, Result, Tensor};
use kernary::backend::OpDef;
use kernary::ops::Reduction;
use kernary::ops::cross_entropy::{DLOGITS, DLOSS, LOGITS, LOSS, OP};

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

    /// How the rows' losses are combined.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The label of rows with no loss and no gradient.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index: Some(ignore_index), ..self }
    }

    /// A weight for each class, in the logits' dtype or f32. It gets no gradient.
    pub fn class_weight(self, class_weight: Tensor) -> Self {
        Self { class_weight: Some(class_weight), ..self }
    }

    /// One f32 that the mean divides by, such as the kept tokens of all accumulated batches. It gets no gradient.
    pub fn divisor(self, divisor: Tensor) -> Self {
        Self { divisor: Some(divisor), ..self }
    }

    /// The share of the target that is spread over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing: Some(label_smoothing), ..self }
    }

    /// The weight of the squared log-sum-exp.
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self { z_loss: Some(z_loss), ..self }
    }

    /// Squashes the scaled logits into `±softcap` with tanh.
    pub fn softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Multiplies the logits first.
    pub fn logit_scale(self, logit_scale: f64) -> Self {
        Self { logit_scale: Some(logit_scale), ..self }
    }

    /// The f32 loss of `logits`, `[.., V]`, for `labels`, `[..]` of u32, i32 or i64.
    pub fn forward(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let backend = Backend::of(OP.name(), logits.device())?;
        let loss = self.output(&OP, &backend, labels)?;
        self.launch(&OP, labels).input(LOGITS, logits).output(LOSS, &loss).run(&backend)?;

        let (options, saved, labels) = (self.clone(), logits.clone(), labels.clone());
        record(backend, loss, (logits, None, None), move |backend, loss, dloss| {
            let (loss_again, dlogits) = (backend.output_like(loss)?, backend.output_like(&saved)?);
            (options.launch(&OP, &labels).input(LOGITS, &saved).input(DLOSS, dloss))
                .output(LOSS, &loss_again)
                .output(DLOGITS, &dlogits)
                .run(backend)?;
            Ok([Some(dlogits), None, None])
        })
    }

    /// Checks what `op` cannot, and makes a tensor for its loss.
    pub(super) fn output(&self, op: &OpDef, backend: &Backend, labels: &Tensor) -> Result<Tensor> {
        require_constant(op.name(), "class_weight", self.class_weight.as_ref())?;
        require_constant(op.name(), "divisor", self.divisor.as_ref())?;
        backend.output(if self.reduction == Reduction::None { labels.dims() } else { &[] }, DType::F32)
    }

    /// Either cross-entropy, with the labels and these options.
    pub(super) fn launch<'t>(&'t self, op: &'static OpDef, labels: &'t Tensor) -> Launch<'t> {
        let slot = |name| op.slot(name).expect("both ops have this slot");
        // The kernel reads a u32 label as an i32.
        let ignore_index = self.ignore_index.map(|index| match u32::try_from(index) {
            Ok(index) if labels.dtype() == DType::U32 => index.cast_signed().into(),
            _ => index,
        });
        (Launch::new(op).input(slot("labels"), labels))
            .input(slot("class_weight"), self.class_weight.as_ref())
            .input(slot("divisor"), self.divisor.as_ref())
            .integer(slot("reduction"), self.reduction as i64)
            .integer(slot("ignore_index"), ignore_index)
            .scalar(slot("label_smoothing"), self.label_smoothing)
            .scalar(slot("z_loss"), self.z_loss)
            .scalar(slot("softcap"), self.softcap)
            .scalar(slot("logit_scale"), self.logit_scale)
    }
}
