//! Vectors as pairs of 256-bit registers, which keeps two chains of dependent instructions in flight.
//!
//! Only [`vectorized!`](super::vectorized) names these types, inside a function that runs after AVX2, FMA and
//! F16C have been detected. Nothing else may: that is what makes their methods sound.
#![allow(unsafe_code, reason = "intrinsics need the features that dispatch has detected")]

use std::arch::x86_64::*;

use super::{LANES, Vector, Words, operator};
use crate::streaming::{CACHE_LINE, Streaming};

#[derive(Clone, Copy)]
pub(crate) struct Floats([__m256; 2]);

#[derive(Clone, Copy)]
pub(crate) struct Halves(__m256i);

/// Evaluates intrinsics that touch no memory.
macro_rules! registers {
    ($intrinsics:expr) => {
        // SAFETY: this module's types are used only where its features have been detected.
        unsafe { $intrinsics }
    };
}

/// Reads registers as other registers or as an array. `bytemuck::cast` would leave checks in every inner
/// loop of a build with debug assertions.
macro_rules! cast {
    ($value:expr, $from:ty => $to:ty) => {
        // SAFETY: this is used between integers, floats and vectors of them, for which any bits are valid.
        unsafe { std::mem::transmute::<$from, $to>($value) }
    };
}

/// Applies an intrinsic to both halves of its arguments.
macro_rules! both {
    ($intrinsic:expr, $($vector:expr),*) => {
        registers!(Floats([$intrinsic($($vector.0[0]),*), $intrinsic($($vector.0[1]),*)]))
    };
}

/// Applies a shifting intrinsic to the bits of both halves.
macro_rules! shifted {
    ($intrinsic:expr, $vector:expr, $bits:expr) => {{
        let [low, high] = cast!($vector.0, [__m256; 2] => [__m256i; 2]);
        let bits = registers!(_mm_cvtsi32_si128($bits.cast_signed()));
        let shifted = registers!([$intrinsic(low, bits), $intrinsic(high, bits)]);
        Floats(cast!(shifted, [__m256i; 2] => [__m256; 2]))
    }};
}

operator!(Floats: Add::add, |a, b| both!(_mm256_add_ps, a, b));
operator!(Floats: Sub::sub, |a, b| both!(_mm256_sub_ps, a, b));
operator!(Floats: Mul::mul, |a, b| both!(_mm256_mul_ps, a, b));
operator!(Floats: Div::div, |a, b| both!(_mm256_div_ps, a, b));
operator!(Floats: BitAnd::bitand, |a, b| both!(_mm256_and_ps, a, b));
operator!(Floats: BitOr::bitor, |a, b| both!(_mm256_or_ps, a, b));
operator!(Halves: BitAnd::bitand, |a, b| Self(registers!(_mm256_and_si256(a.0, b.0))));
operator!(Halves: BitOr::bitor, |a, b| Self(registers!(_mm256_or_si256(a.0, b.0))));

/// Masks that enable the first `count` lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn first_lanes(count: usize) -> [__m256i; 2] {
    let count = _mm256_set1_epi32(count.min(LANES) as i32);
    let (low, high) =
        (_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_setr_epi32(8, 9, 10, 11, 12, 13, 14, 15));
    [_mm256_cmpgt_epi32(count, low), _mm256_cmpgt_epi32(count, high)]
}

/// The bits of the nearest bf16, in the low half of each lane. A NaN stays one.
#[inline]
#[target_feature(enable = "avx2")]
fn nearest_bf16(values: __m256) -> __m256i {
    let bits = _mm256_castps_si256(values);
    let truncated = _mm256_srli_epi32::<16>(bits);
    let odd = _mm256_and_si256(truncated, _mm256_set1_epi32(1));
    let half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    let rounded = _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, half));
    let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
    _mm256_blendv_epi8(rounded, _mm256_or_si256(truncated, _mm256_set1_epi32(0x40)), is_nan)
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen_bf16(words: __m128i) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(words)))
}

impl Halves {
    #[inline(always)]
    fn split(self) -> [__m128i; 2] {
        registers!([_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0)])
    }
}

impl Words for Halves {
    #[inline(always)]
    fn from_array(words: [u16; LANES]) -> Self {
        Self(cast!(words, [u16; LANES] => __m256i))
    }

    #[inline(always)]
    fn to_array(self) -> [u16; LANES] {
        cast!(self.0, __m256i => [u16; LANES])
    }

    #[inline(always)]
    fn splat(word: u16) -> Self {
        Self(registers!(_mm256_set1_epi16(word.cast_signed())))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(registers!(_mm256_sll_epi16(self.0, _mm_cvtsi32_si128(bits.cast_signed()))))
    }

    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        Self(registers!(_mm256_sra_epi16(self.0, _mm_cvtsi32_si128(bits.cast_signed()))))
    }
}

impl Vector for Floats {
    type Words = Halves;

    #[inline(always)]
    fn from_array(lanes: [f32; LANES]) -> Self {
        Self(cast!(lanes, [f32; LANES] => [__m256; 2]))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast!(self.0, [__m256; 2] => [f32; LANES])
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([registers!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn load_short(values: &[f32]) -> Self {
        // SAFETY: the features are present, and the masks keep the loads within the slice.
        unsafe {
            let ([low, high], start) = (first_lanes(values.len()), values.as_ptr());
            Self([_mm256_maskload_ps(start, low), _mm256_maskload_ps(start.wrapping_add(LANES / 2), high)])
        }
    }

    #[inline(always)]
    fn store_short(self, values: &mut [f32]) {
        // A masked store takes dozens of instructions on AMD's processors.
        let (lanes, mut at) = (self.to_array(), 0);
        for piece in [8, 4, 2, 1] {
            if values.len() & piece != 0 {
                values[at..at + piece].copy_from_slice(&lanes[at..at + piece]);
                at += piece;
            }
        }
    }

    #[inline(always)]
    fn stream(self, _: &Streaming, line: &mut [f32; LANES]) {
        if !line.as_ptr().addr().is_multiple_of(CACHE_LINE) {
            return *line = self.to_array();
        }
        // SAFETY: the features are present, the line is ours and aligned, and dropping the leave is the fence.
        unsafe {
            _mm256_stream_ps(line.as_mut_ptr(), self.0[0]);
            _mm256_stream_ps(line.as_mut_ptr().add(LANES / 2), self.0[1]);
        }
    }

    #[inline(always)]
    fn from_f16(words: Halves) -> Self {
        let [low, high] = words.split();
        Self(registers!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]))
    }

    #[inline(always)]
    fn to_f16(self) -> Halves {
        let low = registers!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[0]));
        let high = registers!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[1]));
        Halves(registers!(_mm256_set_m128i(high, low)))
    }

    #[inline(always)]
    fn from_bf16(words: Halves) -> Self {
        let [low, high] = words.split();
        Self(registers!([widen_bf16(low), widen_bf16(high)]))
    }

    #[inline(always)]
    fn to_bf16(self) -> Halves {
        let interleaved = registers!(_mm256_packus_epi32(nearest_bf16(self.0[0]), nearest_bf16(self.0[1])));
        Halves(registers!(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        both!(_mm256_fmadd_ps, self, factor, term)
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        both!(_mm256_sqrt_ps, self)
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        both!(_mm256_max_ps, self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        both!(_mm256_min_ps, self, other)
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        let below = both!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, limit);
        both!(_mm256_blendv_ps, otherwise, then, below)
    }

    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        let equal = both!(_mm256_cmp_ps::<_CMP_EQ_OQ>, self, other);
        both!(_mm256_blendv_ps, otherwise, then, equal)
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        shifted!(_mm256_sll_epi32, self, bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        shifted!(_mm256_srl_epi32, self, bits)
    }
}
