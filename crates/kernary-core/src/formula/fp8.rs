//! FP8 codes from and to their values. Every step is exact in f32, so a backend only has to move bytes.

use super::Float;
use crate::DType;

const SIGN: f64 = 128.0;
const NAN: f64 = 127.0;
/// What an exponent field can add up to, as powers of two.
const EXPONENT_STEPS: [f64; 5] = [16.0, 8.0, 4.0, 2.0, 1.0];

/// An FP8 format.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    /// The codes in a binade.
    binade: f64,
    /// The least subnormal value.
    unit: f64,
    pub largest: f64,
    has_infinity: bool,
}

impl Fp8 {
    pub fn of(dtype: DType) -> Option<Self> {
        let formats = [
            (DType::E4m3, Self { binade: 8.0, unit: 1.0 / 512.0, largest: 448.0, has_infinity: false }),
            (DType::E5m2, Self { binade: 4.0, unit: 1.0 / 65536.0, largest: 57344.0, has_infinity: true }),
        ];
        formats.into_iter().find_map(|(known, format)| (known == dtype).then_some(format))
    }

    fn steps(self) -> impl Iterator<Item = f64> {
        EXPONENT_STEPS.into_iter().filter(move |step| step * self.binade < SIGN)
    }

    /// The value of a `code` from 0 to 255.
    pub(super) fn decode(self, code: Float<'_>) -> Float<'_> {
        let is_positive = code.less(SIGN);
        let bits = is_positive.select(code, code - SIGN);
        let (mut units, mut unit) = (bits, is_positive.select(self.unit, -self.unit));
        for step in self.steps() {
            let stays = units.less((step + 1.0) * self.binade);
            units = stays.select(units, units - step * self.binade);
            unit = stays.select(unit, unit * step.exp2());
        }
        if !self.has_infinity {
            return bits.equals(NAN).select(f64::NAN, units * unit);
        }
        let (top, infinity) = (SIGN - self.binade, is_positive.select(f64::INFINITY, f64::NEG_INFINITY));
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
        value.is_nan().select(NAN, value.less(0.0).select(code + SIGN, code))
    }
}
