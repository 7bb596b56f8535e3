//! An output layer fused with its loss.

use candle_core::{Result, Tensor};
use kernary::ops::linear_cross_entropy::{
    BIAS, DBIAS, DLOSS, DWEIGHT, DX, LOSS, MAX_KEPT_ROWS, OP, SCRATCH_BUDGET, WEIGHT, X,
};

use super::CrossEntropy;
use crate::bridge::{Backend, Launch, record};

/// A linear layer and its cross-entropy, which never hold all the logits. See
/// [`kernary::ops::LinearCrossEntropy`].
///
/// The backward pass forms the logits again, and computes only the gradients that lead to a variable. The
/// [crate](crate) has an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearCrossEntropy {
    weight: Tensor,
    bias: Option<Tensor>,
    loss: CrossEntropy,
    scratch_budget: Option<usize>,
    max_kept_rows: Option<usize>,
}

impl LinearCrossEntropy {
    /// `weight` is `[V, H]`, as in `candle_nn::Linear`.
    pub fn new(weight: Tensor) -> Self {
        Self { weight, bias: None, loss: CrossEntropy::new(), scratch_budget: None, max_kept_rows: None }
    }

    setters! {
        /// A bias for each class.
        bias: Tensor,
        /// The options of the loss.
        loss: CrossEntropy,
        /// The most scratch memory that a pass may take, in bytes.
        scratch_budget: usize,
        /// A bound on the rows that are not ignored. Only that many are multiplied, and more are a fault.
        max_kept_rows: usize,
    }

    /// The f32 loss of `x`, `[.., H]`, for `labels`, `[..]` of u32, i32 or i64.
    pub fn forward(&self, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let backend = Backend::of(OP.name(), x.device())?;
        let loss = self.launch(x, labels)?.result(&backend, LOSS)?;

        let (layer, saved, labels) = (self.clone(), x.clone(), labels.clone());
        record(backend, loss, (x, Some(&self.weight), self.bias.as_ref()), move |backend, _, dloss| {
            let inputs = [(DX, Some(&saved)), (DWEIGHT, Some(&layer.weight)), (DBIAS, layer.bias.as_ref())];
            layer.launch(&saved, &labels)?.input(DLOSS, dloss).gradients(backend, &inputs)
        })
    }

    fn launch<'t>(&'t self, x: &'t Tensor, labels: &'t Tensor) -> Result<Launch<'t>> {
        let limit = |value: Option<usize>| value.map(|value| i64::try_from(value).unwrap_or(i64::MAX));
        Ok((self.loss.launch(&OP, labels)?.input(X, x).input(WEIGHT, &self.weight))
            .input(BIAS, self.bias.as_ref())
            .integer(SCRATCH_BUDGET, limit(self.scratch_budget))
            .integer(MAX_KEPT_ROWS, limit(self.max_kept_rows)))
    }
}
