//! What the formulas of the losses between distributions share.

use super::KlReduction;
use crate::formula::{Float, Labels, Mask};

/// `probability · value`, which is 0 where the probability is, whatever the value.
pub(super) fn weighted<'f>(probability: Float<'f>, value: Float<'f>) -> Float<'f> {
    probability.vanishes().select(0.0, probability * value)
}

/// What the gradient of each element's loss is multiplied by.
pub(super) fn upstream<'f>(factor: Float<'f>, grad_scale: Float<'f>, dloss: Option<Float<'f>>) -> Float<'f> {
    dloss.into_iter().fold(factor * grad_scale, |product, dloss| product * dloss)
}

/// The rows whose label is not ignored.
pub(super) struct Kept<'f> {
    is_ignored: Option<Mask<'f>>,
    pub count: Float<'f>,
}

impl<'f> Kept<'f> {
    pub fn new(x: Float<'f>, labels: Option<Labels<'f>>, ignore_index: i64) -> Self {
        let is_ignored = labels.map(|labels| labels.equals(ignore_index));
        Self {
            is_ignored,
            count: is_ignored.map_or(x.rows(), |is_ignored| is_ignored.select(0.0, 1.0).total()),
        }
    }

    /// 0 in the other rows, whatever they hold.
    pub fn only(&self, value: Float<'f>) -> Float<'f> {
        self.is_ignored.map_or(value, |is_ignored| is_ignored.select(0.0, value))
    }
}

impl KlReduction {
    /// The loss from that of each element in so many `rows`, and what each of those was multiplied by.
    pub(super) fn apply<'f>(self, losses: Float<'f>, rows: Float<'f>) -> (Float<'f>, Float<'f>) {
        let factor = match self {
            Self::BatchMean => rows.share(),
            Self::Mean => (rows * losses.width()).share(),
            Self::Sum | Self::None => rows.constant(1.0),
        };
        // Scaling the terms spares a launch after their sum.
        (if self == Self::None { losses } else { (losses * factor).total() }, factor)
    }
}
