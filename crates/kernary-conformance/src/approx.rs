//! Numbers that carry their own tolerance.
//!
//! An oracle states its formula once, in [`Approx`]. The value is the plain f64 result, and each operation
//! adds what an f32 kernel may lose in it, so tolerances follow from lengths and conditioning by themselves.

use std::ops::{Add, Div, Mul, Neg, Sub};

use kernary_core::{DType, bf16, f16};

use crate::format::Format;

/// The unit roundoff of f32.
const UNIT: f64 = 1.0 / (1 << 24) as f64;
/// The relative error allowed to one operation. The margin is for kernels that arrange a formula otherwise.
pub(crate) const STEP: f64 = 4.0 * UNIT;
/// What rounding to a subnormal f32 may lose.
const UNDERFLOW: f64 = f32::MIN_POSITIVE as f64 * STEP;
/// A GPU's exponential and reciprocal flush subnormal results to zero.
pub(crate) const FLUSH: f64 = f32::MIN_POSITIVE as f64;

/// A value, and how far from it a right kernel's f32 can be.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Approx {
    pub(crate) value: f64,
    pub(crate) error: f64,
}

pub(crate) const fn exact(value: f64) -> Approx {
    Approx { value, error: 0.0 }
}

/// The nearest value of `dtype`, by way of f32 as in a kernel.
pub(crate) fn round(value: f64, dtype: DType) -> f64 {
    match Format::of(dtype) {
        Format::F32 => (value as f32).into(),
        Format::F16 => f16::from_f32(value as f32).into(),
        Format::Bf16 => bf16::from_f32(value as f32).into(),
        Format::Fp8(format) => format.decode(format.encode(value)),
        Format::I32 | Format::I64 | Format::Byte => value,
    }
}

/// The most that rounding a number of this magnitude to a 16-bit `dtype` can lose. Nothing for f32.
pub(crate) fn rounding_error(magnitude: f64, dtype: DType) -> f64 {
    match Format::of(dtype) {
        Format::F16 => magnitude.max(f16::MIN_POSITIVE.into()) / 2048.0,
        Format::Bf16 => magnitude / 256.0,
        Format::Fp8(format) => format.step(magnitude) / 2.0,
        Format::F32 | Format::I32 | Format::I64 | Format::Byte => 0.0,
    }
}

fn computed(value: f64, inherited: f64) -> Approx {
    Approx { value, error: inherited + value.abs() * STEP + UNDERFLOW }
}

impl Approx {
    /// A constant that a kernel may hold in f32.
    pub(crate) fn constant(value: f64) -> Self {
        Self { value, error: (round(value, DType::F32) - value).abs() }
    }

    /// Anything from `low` to `high`.
    pub(crate) fn between(low: f64, high: f64) -> Self {
        Self { value: low.midpoint(high), error: (high - low) / 2.0 }
    }

    pub(crate) fn abs(self) -> Self {
        Self { value: self.value.abs(), ..self }
    }

    pub(crate) fn widened(self, error: f64) -> Self {
        Self { error: self.error + error, ..self }
    }

    /// The least and greatest value that a right kernel can store in `dtype`.
    pub(crate) fn bounds(self, dtype: DType) -> (f64, f64) {
        let error = if self.value.is_finite() { self.error } else { 0.0 };
        (round(self.value - error, dtype), round(self.value + error, dtype))
    }

    /// A rounding that the op specifies. It may go either way only where the error reaches across a tie.
    pub(crate) fn rounded(self, dtype: DType) -> Self {
        if dtype == DType::F32 {
            return self;
        }
        let (value, (low, high)) = (round(self.value, dtype), self.bounds(dtype));
        Self { value, error: (high - value).max(value - low) }
    }

    /// A monotonic function, computed to a few units in the last place.
    fn through(self, function: impl Fn(f64) -> f64) -> Self {
        let value = function(self.value);
        let distance = |end: f64| (function(end) - value).abs();
        let spread = match self.value.is_finite() {
            true => distance(self.value - self.error).max(distance(self.value + self.error)),
            false => 0.0,
        };
        computed(value, spread + value.abs() * STEP)
    }

    pub(crate) fn sqrt(self) -> Self {
        self.through(|x| if x < 0.0 { 0.0 } else { x.sqrt() })
    }

    /// As `exp2(x · log2 e)`, whose product is rounded.
    pub(crate) fn exp(self) -> Self {
        (self * 1.0).through(f64::exp).widened(FLUSH)
    }

    /// Near 1, a GPU's logarithm has an absolute error.
    pub(crate) fn ln(self) -> Self {
        self.through(f64::ln).widened(2.0 * STEP)
    }

    /// A `tanh` made from an exponential has an absolute error, so near 0 it must give way to a series.
    pub(crate) fn tanh(self) -> Self {
        let nearness = (40.0 * (self.value.abs() + self.error)).min(1.0);
        self.through(f64::tanh).widened(2.0 * STEP * nearness + FLUSH)
    }

    /// Kernels use a polynomial whose error is absolute.
    pub(crate) fn erf(self) -> Self {
        self.through(libm::erf).widened(2.0 * STEP)
    }

    pub(crate) fn sigmoid(self) -> Self {
        let sigmoid = (self * 1.0).through(|x| 1.0 / (1.0 + (-x).exp()));
        sigmoid.widened(sigmoid.value * 2.0 * STEP + FLUSH)
    }

    /// The power of a number from 0 to 1, within one unit in the last place.
    pub(crate) fn pow(self, exponent: f64) -> Self {
        let value = self.value.powf(exponent);
        Self { value, error: (self.value + self.error).powf(exponent) - value + 2.0 * UNIT }
    }

    pub(crate) fn clamp(self, low: f64, high: f64) -> Self {
        self.through(|x| x.clamp(low, high))
    }
}

/// A sum in any order. Its roundings are taken to add up like a random walk, with a wide margin.
pub(crate) fn sum(terms: impl IntoIterator<Item = Approx>) -> Approx {
    repeated_sum(terms, 1)
}

/// The sum of `repeats` copies of `terms`.
pub(crate) fn repeated_sum(terms: impl IntoIterator<Item = Approx>, repeats: usize) -> Approx {
    let (mut total, mut magnitude, mut count) = (exact(0.0), 0.0, 0);
    for term in terms {
        total = Approx { value: total.value + term.value, error: total.error + term.error };
        magnitude += term.value.abs();
        count += 1;
    }
    // Equal terms round the same way each time, for as long as one accumulator runs.
    let roundings = walk(count * repeats) + (repeats - 1).min(8192) as f64;
    let repeats = repeats as f64;
    Approx { value: total.value * repeats, error: (total.error + magnitude * roundings * UNIT) * repeats }
}

fn walk(terms: usize) -> f64 {
    8.0 + (terms as f64).sqrt()
}

pub(crate) fn mean(terms: impl ExactSizeIterator<Item = Approx>) -> Approx {
    let count = terms.len() as f64;
    sum(terms) / count
}

/// A dot product, which may run on tensor cores: they truncate the running sum every few terms.
pub(crate) fn dot(a: &[impl Into<Approx> + Copy], b: &[f64]) -> Approx {
    let (mut value, mut magnitude, mut inherited) = (0.0, 0.0, 0.0);
    for (&a, b) in a.iter().zip(b) {
        let a: Approx = a.into();
        value += a.value * b;
        magnitude += (a.value * b).abs();
        inherited += a.error * b.abs();
    }
    let terms = a.len() as f64;
    let truncation = f64::abs(value) * terms / 8.0;
    let error = (magnitude * (walk(a.len()) + 8.0) + truncation) * UNIT + terms * UNDERFLOW;
    Approx { value, error: inherited + error }
}

impl From<f64> for Approx {
    fn from(value: f64) -> Self {
        exact(value)
    }
}

impl Neg for Approx {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl<T: Into<Approx>> Add<T> for Approx {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        // A kernel that multiplies a bracket out rounds the operands, however small their sum.
        let spread = self.value.abs().min(other.value.abs()) * UNIT;
        computed(self.value + other.value, self.error + other.error + spread)
    }
}

impl<T: Into<Approx>> Sub<T> for Approx {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + -other.into()
    }
}

impl<T: Into<Approx>> Mul<T> for Approx {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let inherited = self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        computed(self.value * other.value, inherited)
    }
}

impl<T: Into<Approx>> Div<T> for Approx {
    type Output = Self;

    fn div(self, other: T) -> Self {
        let other = other.into();
        let value = self.value / other.value;
        let inherited = (self.error + value.abs() * other.error) / (other.value.abs() - other.error).max(0.0);
        computed(value, inherited + value.abs() * STEP + FLUSH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rounding_may_flip_only_at_a_tie() {
        let near = |value| Approx { value, error: 1e-6 }.rounded(DType::Bf16);
        assert_eq!(near(1.001).error, 0.0);
        assert_eq!(near(1.0 + 1.0 / 256.0).error, 1.0 / 128.0);
    }

    #[test]
    fn cancellation_widens_the_tolerance() {
        let share = |x: f64| (exact(x) * 1.0 - (x - 1.0)).error;
        assert!(share(2.0) < 1e-6 && share(1e6) > 0.1);
    }
}
