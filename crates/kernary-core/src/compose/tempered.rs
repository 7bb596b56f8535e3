//! The distribution that an output layer's logits stand for, in a formula.

use crate::formula::Float;
use crate::ops::divergence::weighted;

/// The softmax of `z = softcap · tanh(scale · logits / softcap) / temperature`.
pub(super) struct Tempered<'f> {
    pub z: Float<'f>,
    /// The derivative of `z` by the logits.
    pub slope: Float<'f>,
    /// `z` less its greatest, the exponential of that, and each row's sum of those.
    pub shifted: Float<'f>,
    pub shares: Float<'f>,
    pub total: Float<'f>,
}

impl<'f> Tempered<'f> {
    pub fn new(
        logits: Float<'f>,
        scale: Float<'f>,
        softcap: Option<Float<'f>>,
        temperature: Float<'f>,
    ) -> Self {
        let squash = |logit: Float<'f>| softcap.map_or(logit, |cap| (logit * (scale / cap)).tanh());
        let (squashed, factor, slope) =
            (squash(logits), softcap.unwrap_or(scale) / temperature, scale / temperature);
        let shifted = (squashed - squash(logits.row_max())) * factor;
        Self {
            z: squashed * factor,
            slope: if softcap.is_some() { slope * (1.0 - squashed.square()) } else { slope },
            shifted,
            shares: shifted.exp(),
            total: shifted.exp().row_sum(),
        }
    }

    pub fn probabilities(&self) -> Float<'f> {
        self.shares * (1.0 / self.total)
    }

    pub fn log_probabilities(&self) -> Float<'f> {
        self.shifted - self.total.ln()
    }

    /// The expected value of `shifted`.
    pub fn center(&self) -> Float<'f> {
        weighted(self.shares, self.shifted).row_sum() / self.total
    }

    pub fn entropy(&self) -> Float<'f> {
        self.total.ln() - self.center()
    }
}
