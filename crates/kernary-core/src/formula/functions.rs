//! Functions that are formulas themselves, and so need nothing of a backend.

use std::f64::consts::{FRAC_2_PI, TAU};

use super::{Float, Mask, Term};
use crate::ops::Approximate;

impl<'f> Float<'f> {
    /// A number, as a term of this formula.
    pub fn constant(self, number: f64) -> Self {
        number.beside(self)
    }

    /// Where it is above `other`.
    pub fn greater(self, other: impl Term<'f>) -> Mask<'f> {
        other.beside(self).less(self)
    }

    /// Where it is so small that arithmetic may take it for zero.
    pub fn vanishes(self) -> Mask<'f> {
        self.abs().less(f64::from(f32::MIN_POSITIVE))
    }

    /// The greater of the two. If this is NaN, so is the result.
    pub fn at_least(self, bound: impl Term<'f>) -> Self {
        self.less(bound).select(bound, self)
    }

    /// The lesser of the two. If this is NaN, so is the result.
    pub fn at_most(self, bound: impl Term<'f>) -> Self {
        self.greater(bound).select(bound, self)
    }

    /// The nearest value from `least` to `most`.
    pub fn clamp(self, least: impl Term<'f>, most: impl Term<'f>) -> Self {
        self.at_least(least).at_most(most)
    }

    /// −1, 0 or 1, and NaN for NaN.
    pub fn sign(self) -> Self {
        self.greater(0.0).select(1.0, self.less(0.0).select(-1.0, self))
    }

    /// Its square.
    pub fn square(self) -> Self {
        self * self
    }

    /// The reciprocal of a count, or 0 for none, so that a mean of nothing is 0.
    pub fn share(self) -> Self {
        self.equals(0.0).select(0.0, 1.0 / self)
    }

    /// The mean of all its values, or 0 if there are none.
    pub fn mean(self) -> Self {
        (self * self.count().share()).total()
    }

    /// The mean along each row.
    pub fn row_mean(self) -> Self {
        self.row_sum() / self.width()
    }

    /// `ln Σ exp` along each row.
    pub fn log_sum_exp(self) -> Self {
        let top = self.row_max();
        top + (self - top).exp().row_sum().ln()
    }

    /// `ln(1 + x)`, which stays accurate near 0.
    pub fn ln_1p(self) -> Self {
        // That is 2·atanh(s), and the terms left out are below 1e-8 of it.
        let s = self / (self + 2.0);
        let series = [7.0, 5.0, 3.0, 1.0]
            .into_iter()
            .fold(s.constant(1.0 / 9.0), |sum, odd| sum * s.square() + 1.0 / odd);
        s.abs().less(0.2).select(s * series * 2.0, (self + 1.0).ln())
    }

    /// `1 / (1 + exp(−x))`.
    pub fn sigmoid(self) -> Self {
        self.sigmoids()[0]
    }

    /// `σ(x)` and `σ(−x)`, from an exponential that cannot overflow.
    fn sigmoids(self) -> [Self; 2] {
        let e = (-self.abs()).exp();
        let (large, is_negative) = ((e + 1.0).recip(), self.less(0.0));
        [is_negative.select(e * large, large), is_negative.select(large, e * large)]
    }

    /// `x·σ(z)` and its slope, given `z` and `x·z′`.
    fn times_sigmoid(self, z: Self, x_dz: Self) -> [Self; 2] {
        let [sigmoid, rest] = z.sigmoids();
        [self * sigmoid, sigmoid * (rest * x_dz + 1.0)]
    }

    /// `x·σ(x)`, and its slope.
    pub fn silu(self) -> [Self; 2] {
        self.times_sigmoid(self, self)
    }

    /// GELU, and its slope.
    pub fn gelu(self, approximate: Approximate) -> [Self; 2] {
        match approximate {
            Approximate::None => {
                // Φ(−|x|) = exp(−x²/2) · t · P(t) for t = 1 / (1 + 0.3·|x|). P is the minimax fit of the relative error
                // over |x| ≤ 14.5, where Φ leaves f32's range. Evaluated in f32 it is within 3e-7.
                const P: [f64; 9] = [
                    0.00500029512,
                    0.0129189212,
                    -0.113439374,
                    0.16003181,
                    -0.0242543183,
                    0.117099732,
                    0.102580175,
                    0.120415583,
                    0.11964722,
                ];
                let (t, bell) = ((self.abs() * 0.3 + 1.0).recip(), (self.square() * -0.5).exp());
                let tail = bell * t * P[1..].iter().fold(t.constant(P[0]), |sum, &term| sum * t + term);
                let below = self.less(0.0).select(tail, 1.0 - tail);
                [self * below, below + self * bell * TAU.sqrt().recip()]
            }
            Approximate::Tanh => {
                // (1 + tanh u) / 2 is σ(2u). Beyond ±100 that is 0 or 1, and the bound keeps the cube finite.
                let linear = 2.0 * FRAC_2_PI.sqrt();
                let (square, cubic) = (self.square().at_most(1e4), linear * 0.044715);
                let slope = self.clamp(-100.0, 100.0) * (square * (3.0 * cubic) + linear);
                self.times_sigmoid(self * (square * cubic + linear), slope)
            }
        }
    }
}
