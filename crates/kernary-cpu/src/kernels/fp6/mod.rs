//! FP6 weights.

pub(super) mod gemm;
pub(super) mod grouped;
#[cfg(target_arch = "x86_64")]
pub(super) mod integers;
pub(super) mod pack;
mod packing;
pub(super) mod quantize;

use kernary_core::DType;

/// An FP6 format. A code is a sign bit, then an exponent, then a mantissa.
#[derive(Clone, Copy)]
struct Format {
    mantissa_bits: u32,
    bias: u32,
    largest: f32,
    /// The exponent of `largest`.
    emax: u32,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let formats = [
            (DType::E3m2, Self { mantissa_bits: 2, bias: 3, largest: 28.0, emax: 4 }),
            (DType::E2m3, Self { mantissa_bits: 3, bias: 1, largest: 7.5, emax: 2 }),
        ];
        formats.into_iter().find(|(known, _)| *known == dtype).expect("core has checked the dtype").1
    }
}

/// 2ⁿ, for `n` in the normal range.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n + 127).cast_unsigned() << 23)
}
