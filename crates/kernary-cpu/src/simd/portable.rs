//! Vectors as arrays, which the compiler maps to the target's baseline SIMD.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::{LANES, Vector, Words, operator};

#[derive(Clone, Copy)]
pub(crate) struct Floats([f32; LANES]);

#[derive(Clone, Copy)]
pub(crate) struct Halves([u16; LANES]);

#[inline(always)]
fn lanes<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    for (position, lane) in lanes.iter_mut().enumerate() {
        *lane = value(position);
    }
    lanes
}

operator!(Floats: Add::add, |a, b| Self(lanes(|i| a.0[i] + b.0[i])));
operator!(Floats: Sub::sub, |a, b| Self(lanes(|i| a.0[i] - b.0[i])));
operator!(Floats: Mul::mul, |a, b| Self(lanes(|i| a.0[i] * b.0[i])));
operator!(Floats: Div::div, |a, b| Self(lanes(|i| a.0[i] / b.0[i])));
operator!(Floats: BitAnd::bitand, |a, b| Self(lanes(|i| f32::from_bits(a.0[i].to_bits() & b.0[i].to_bits()))));
operator!(Floats: BitOr::bitor, |a, b| Self(lanes(|i| f32::from_bits(a.0[i].to_bits() | b.0[i].to_bits()))));
operator!(Halves: BitAnd::bitand, |a, b| Self(lanes(|i| a.0[i] & b.0[i])));
operator!(Halves: BitOr::bitor, |a, b| Self(lanes(|i| a.0[i] | b.0[i])));

impl Words for Halves {
    #[inline(always)]
    fn from_array(words: [u16; LANES]) -> Self {
        Self(words)
    }

    #[inline(always)]
    fn to_array(self) -> [u16; LANES] {
        self.0
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(lanes(|i| self.0[i] << bits))
    }

    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        Self(lanes(|i| (self.0[i].cast_signed() >> bits).cast_unsigned()))
    }
}

impl Vector for Floats {
    type Words = Halves;

    #[inline(always)]
    fn from_array(lanes: [f32; LANES]) -> Self {
        Self(lanes)
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[cold]
    fn load_short(values: &[f32]) -> Self {
        let mut lanes = [0.0; LANES];
        lanes[..values.len()].copy_from_slice(values);
        Self(lanes)
    }

    #[cold]
    fn store_short(self, values: &mut [f32]) {
        values.copy_from_slice(&self.0[..values.len()]);
    }

    fn from_f16(words: Halves) -> Self {
        let mut lanes = [0.0; LANES];
        words.0.reinterpret_cast::<f16>().convert_to_f32_slice(&mut lanes);
        Self(lanes)
    }

    fn to_f16(self) -> Halves {
        let mut words = [0; LANES];
        words.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&self.0);
        Halves(words)
    }

    #[inline(always)]
    fn from_bf16(words: Halves) -> Self {
        Self(lanes(|i| f32::from_bits(u32::from(words.0[i]) << 16)))
    }

    fn to_bf16(self) -> Halves {
        Halves(lanes(|i| bf16::from_f32(self.0[i]).to_bits()))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, a fused product is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Self(lanes(|i| self.0[i].mul_add(factor.0[i], term.0[i])))
        } else {
            self * factor + term
        }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(lanes(|i| self.0[i].sqrt()))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_below(self, self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.if_below(other, self, other)
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(lanes(|i| std::hint::select_unpredictable(self.0[i] < limit.0[i], then.0[i], otherwise.0[i])))
    }

    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(lanes(|i| std::hint::select_unpredictable(self.0[i] == other.0[i], then.0[i], otherwise.0[i])))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(lanes(|i| f32::from_bits(self.0[i].to_bits() << bits)))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(lanes(|i| f32::from_bits(self.0[i].to_bits() >> bits)))
    }
}
