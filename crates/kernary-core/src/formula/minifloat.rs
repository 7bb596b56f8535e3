//! FP8 codes from and to their values, and FP6 codes to theirs.
//!
//! Every step is exact in f32, so a backend only has to move bytes.

use super::Float;
use crate::DType;
use crate::ops::ScaleRule;

const NAN: f64 = 127.0;
/// What an exponent field can add up to, as powers of two.
const EXPONENT_STEPS: [f64; 5] = [16.0, 8.0, 4.0, 2.0, 1.0];

/// A format of eight bits or six.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    /// The codes in a binade.
    binade: f64,
    /// The least subnormal value.
    unit: f64,
    pub largest: f64,
    /// The sign bit. Only FP8 has codes that are not finite.
    sign: f64,
    has_infinity: bool,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let finite = |binade, unit, largest, sign| Self { binade, unit, largest, sign, has_infinity: false };
        let formats = [
            (DType::E4m3, finite(8.0, 1.0 / 512.0, 448.0, 128.0)),
            (DType::E5m2, Self { has_infinity: true, ..finite(4.0, 1.0 / 65536.0, 57344.0, 128.0) }),
            (DType::E3m2, finite(4.0, 1.0 / 16.0, 28.0, 32.0)),
            (DType::E2m3, finite(8.0, 1.0 / 8.0, 7.5, 32.0)),
        ];
        formats.into_iter().find_map(|(known, format)| (known == dtype).then_some(format))
    }

    fn steps(self) -> impl Iterator<Item = f64> {
        EXPONENT_STEPS.into_iter().filter(move |step| step * self.binade < self.sign)
    }

    /// The greatest magnitude of an MX block, over its scale, is below this and at least half of it.
    pub fn block_limit(self, rule: ScaleRule) -> f64 {
        let next_power = (self.largest.log2().floor() + 1.0).exp2();
        if rule == ScaleRule::Even { next_power * (1.0 - 0.25 / self.binade) } else { next_power }
    }

    /// The nearest finite value, ties to even.
    pub fn nearest(self, value: Float<'_>) -> Float<'_> {
        self.decode(self.encode(value))
    }

    /// The value of a `code`.
    pub(super) fn decode(self, code: Float<'_>) -> Float<'_> {
        let is_positive = code.less(self.sign);
        let bits = is_positive.select(code, code - self.sign);
        let (mut units, mut unit) = (bits, is_positive.select(self.unit, -self.unit));
        for step in self.steps() {
            let stays = units.less((step + 1.0) * self.binade);
            units = stays.select(units, units - step * self.binade);
            unit = stays.select(unit, unit * step.exp2());
        }
        if !self.has_infinity {
            return bits.equals(NAN).select(f64::NAN, units * unit);
        }
        let (top, infinity) = (self.sign - self.binade, is_positive.select(f64::INFINITY, f64::NEG_INFINITY));
        bits.less(top).select(units * unit, bits.equals(top).select(infinity, f64::NAN))
    }

    /// The code of the nearest finite value, ties to even.
    pub(super) fn encode(self, value: Float<'_>) -> Float<'_> {
        let (mut units, mut code) =
            (value.abs().at_most(self.largest) * self.unit.recip(), value.constant(0.0));
        for step in self.steps() {
            let stays = units.less(self.binade * step.exp2());
            units = stays.select(units, units * (-step).exp2());
            code = stays.select(code, code + step * self.binade);
        }
        for step in [8.0, 4.0, 2.0].into_iter().filter(|&step| step <= self.binade) {
            let stays = units.less(step);
            (units, code) = (stays.select(units, units - step), stays.select(code, code + step));
        }
        // From an even code, with less than two units left.
        let code = code + units.less(1.5).select(units.greater(0.5).select(1.0, 0.0), 2.0);
        value.is_nan().select(NAN, value.less(0.0).select(code + self.sign, code))
    }
}
