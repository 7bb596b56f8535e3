//! Floats taken apart by integer arithmetic, which flushes no subnormal number.

use super::{Float, Int};

/// Of an f32.
pub(crate) const FRACTION_BITS: i32 = 23;
pub(crate) const BIAS: i32 = 127;
pub(crate) const INFINITY_BITS: i32 = f32::INFINITY.to_bits() as i32;
const LEAST_NORMAL_BITS: i32 = 1 << FRACTION_BITS;

/// `significand · 2^exponent`, with a significand from 1 up to 2.
#[derive(Clone, Copy)]
pub(crate) struct Magnitude<'g> {
    pub significand: Float<'g>,
    pub exponent: Int<'g>,
}

impl<'g> Magnitude<'g> {
    /// Of the f32 with these `bits`, which have no sign. Zero becomes 2⁻²⁷⁶.
    pub fn of(bits: Int<'g>) -> Self {
        // The bits of a subnormal number count units of 2⁻¹⁴⁹, and a cast of that count is exact and normal.
        let is_subnormal = bits.less(LEAST_NORMAL_BITS);
        let normal = is_subnormal.select(bits.float().to_bits(), bits);
        Self {
            significand: Float::from_bits(normal.field(0, FRACTION_BITS) | (BIAS << FRACTION_BITS)),
            exponent: (normal >> FRACTION_BITS) - is_subnormal.select(2 * BIAS + FRACTION_BITS - 1, BIAS),
        }
    }
}

impl<'g> Float<'g> {
    /// The bits without the sign. They are ordered as magnitudes are, with NaN last.
    pub fn magnitude_bits(self) -> Int<'g> {
        self.to_bits() & i32::MAX
    }

    /// For exponents from −126 to 127.
    pub fn power_of_two(exponent: Int<'g>) -> Self {
        Self::from_bits((exponent + BIAS) << FRACTION_BITS)
    }

    /// Two numbers, neither of them subnormal, whose product is this one.
    pub fn normal_factors(self) -> [Self; 2] {
        let bits = self.magnitude_bits();
        let is_subnormal = bits.less(LEAST_NORMAL_BITS);
        let fraction = bits.float() * self.to_bits().less(0).select(-f32::EPSILON, f32::EPSILON);
        [is_subnormal.select(fraction, self), is_subnormal.select(f32::MIN_POSITIVE, 1.0)]
    }
}
