//! What the formulas of the losses between distributions share.

use super::KlReduction;
use crate::DType;
use crate::formula::{Float, Labels, Mask};

/// `probability · value`, which is 0 where the probability is, whatever the value.
pub(crate) fn weighted<'f>(probability: Float<'f>, value: Float<'f>) -> Float<'f> {
    probability.vanishes().select(0.0, probability * value)
}

/// Each element's term of [`Jsd`](super::Jsd), and its slope by `ln_q`.
pub(crate) fn jensen_shannon<'f>(ln_q: Float<'f>, ln_p: Float<'f>, beta: Float<'f>) -> [Float<'f>; 2] {
    // Everything is relative to the larger probability, so the mixture neither underflows nor meets ∞ − ∞.
    let is_q_less = ln_q.less(ln_p);
    let top = is_q_less.select(ln_p, ln_q).at_least(f64::from(f32::MIN));
    let (ln_q, ln_p, scale) = (ln_q - top, ln_p - top, top.exp());
    let ratio = (ln_q + ln_p).exp();

    // At either end of `beta` the mixture is one of the two, and the other's divergence from it counts in full.
    let (beta, rest) = (beta.rounded(DType::F32), 1.0 - beta);
    let (is_forward, is_reverse) = (beta.equals(0.0), rest.equals(0.0));
    let q = is_reverse.select(1.0, rest) * is_q_less.select(ratio, 1.0);
    let p = is_forward.select(1.0, beta) * is_q_less.select(1.0, ratio);
    let ln_m = is_forward.select(ln_q, is_reverse.select(ln_p, (q + p).ln()));
    let (q, p) = (q * scale, p * scale);
    let student = weighted(q, ln_q - ln_m);
    let slope = student + is_reverse.select(1.0, 0.0) * q - is_forward.select(1.0, 0.0) * p;
    [student + weighted(p, ln_p - ln_m), slope]
}

/// What the gradient of each element's loss is multiplied by.
pub(super) fn upstream<'f>(factor: Float<'f>, grad_scale: Float<'f>, dloss: Option<Float<'f>>) -> Float<'f> {
    dloss.into_iter().fold(factor * grad_scale, |product, dloss| product * dloss)
}

/// The rows whose label is not ignored.
pub(crate) struct Kept<'f> {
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
