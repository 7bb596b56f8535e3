//! The dtypes that the suite can read, write and judge, for matches with no wildcard arm.

use kernary_core::DType;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    F32,
    F16,
    Bf16,
    Fp8(Minifloat),
    I32,
    I64,
    /// Bytes, and FP6 codes as the integers 0 to 63.
    Byte,
}

impl Format {
    #[inline]
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::Bf16 => Self::Bf16,
            DType::E4m3 => Self::Fp8(Minifloat { mantissa_bits: 3, bias: 7, largest: 448.0 }),
            DType::E5m2 => Self::Fp8(Minifloat { mantissa_bits: 2, bias: 15, largest: 57344.0 }),
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::U8 | DType::E3m2 | DType::E2m3 => Self::Byte,
            // Cases and case files name only the dtypes above, and this crate is released with core.
            unknown => unreachable!("the suite has no format for {unknown}"),
        }
    }
}

/// A float of one byte, by the OCP's definition.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    pub(crate) mantissa_bits: i32,
    bias: i32,
    pub(crate) largest: f64,
}

impl Minifloat {
    /// The gap between its values around `magnitude`.
    pub(crate) fn step(self, magnitude: f64) -> f64 {
        2f64.powi(libm::ilogb(magnitude).max(1 - self.bias) - self.mantissa_bits)
    }

    pub(crate) fn decode(self, code: u8) -> f64 {
        let (bits, binade) = (i32::from(code & 0x7f), 1 << self.mantissa_bits);
        let significand = if bits < binade { bits } else { binade + bits % binade };
        let magnitude =
            f64::from(significand) * 2f64.powi((bits / binade).max(1) - self.bias - self.mantissa_bits);
        let beyond = if significand == binade { f64::INFINITY } else { f64::NAN };
        (if magnitude > self.largest { beyond } else { magnitude }) * if code < 0x80 { 1.0 } else { -1.0 }
    }

    /// The nearest finite value, ties to even.
    pub(crate) fn encode(self, value: f64) -> u8 {
        if value.is_nan() {
            return 0x7f;
        }
        let (magnitude, binade) = (value.abs().min(self.largest), 1 << self.mantissa_bits);
        let lower_binades = libm::ilogb(magnitude).max(1 - self.bias) + self.bias - 1;
        let bits = lower_binades * binade + (magnitude / self.step(magnitude)).round_ties_even() as i32;
        bits as u8 | if value.is_sign_negative() { 0x80 } else { 0 }
    }
}
