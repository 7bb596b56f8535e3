//! What x86-64 has and `fearless_simd` lacks: f16, masked loads and stores, and stores that go round the caches.
//!
//! Only [`vectorized!`](super::vectorized) names these vectors, in a function that it calls with their level's token.
//! Nothing else may: that is what makes their methods sound.
#![allow(unsafe_code, reason = "intrinsics need the features that dispatch has detected")]

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, Avx512, f32x8, f32x16, u16x8};

use super::{Floats, LANES, Vector, Words};
use crate::streaming::{CACHE_LINE, Streaming};

/// Evaluates intrinsics that touch no memory, and gives the result as a vector of `fearless_simd`.
macro_rules! registers {
    ($intrinsics:expr) => {
        // SAFETY: this module's vectors are used only where their features have been detected.
        unsafe { $intrinsics }.simd_into(Self::token())
    };
}

impl Vector for Floats<Avx2> {
    type Level = Avx2;
    const HELD: usize = 4;

    #[inline(always)]
    fn token() -> Avx2 {
        // SAFETY: as in `registers!`.
        unsafe { Avx2::assume_supported() }
    }

    #[inline(always)]
    fn from_f16(words: Words<Self>) -> Self {
        let (low, high) = words.split();
        let low: f32x8<_> = registers!(_mm256_cvtph_ps(low.into()));
        let high: f32x8<_> = registers!(_mm256_cvtph_ps(high.into()));
        Self(low.combine(high))
    }

    #[inline(always)]
    fn to_f16(self) -> Words<Self> {
        let (low, high) = self.0.split();
        let low: u16x8<_> = registers!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low.into()));
        let high: u16x8<_> = registers!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high.into()));
        low.combine(high)
    }

    #[inline(always)]
    fn load_short(values: &[f32]) -> Self {
        let ((low, high), start) = (Self::first_lanes(values.len()).to_vector().split(), values.as_ptr());
        // SAFETY: the features are present, and the masks keep the loads within the slice.
        let (low, high) = unsafe {
            (
                _mm256_maskload_ps(start, low.into()),
                _mm256_maskload_ps(start.wrapping_add(LANES / 2), high.into()),
            )
        };
        Self(f32x8::simd_from(Self::token(), low).combine(f32x8::simd_from(Self::token(), high)))
    }

    #[inline(always)]
    fn stream(self, _: &Streaming, line: &mut [f32; LANES]) {
        if !line.as_ptr().addr().is_multiple_of(CACHE_LINE) {
            return *line = self.to_array();
        }
        let (low, high) = self.0.split();
        // SAFETY: the features are present, the line is ours and aligned, and dropping `Streaming` is the fence.
        unsafe {
            _mm256_stream_ps(line.as_mut_ptr(), low.into());
            _mm256_stream_ps(line.as_mut_ptr().add(LANES / 2), high.into());
        }
    }
}

/// A bit for each of the first `count` lanes.
#[inline(always)]
fn first_bits(count: usize) -> __mmask16 {
    !(!0u32 << count.min(LANES)) as u16
}

impl Vector for Floats<Avx512> {
    type Level = Avx512;
    const HELD: usize = 16;

    #[inline(always)]
    fn token() -> Avx512 {
        // SAFETY: as in `registers!`.
        unsafe { Avx512::assume_supported() }
    }

    #[inline(always)]
    fn from_f16(words: Words<Self>) -> Self {
        Self(registers!(_mm512_cvtph_ps(words.into())))
    }

    #[inline(always)]
    fn to_f16(self) -> Words<Self> {
        registers!(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0.into()))
    }

    #[inline(always)]
    fn load_short(values: &[f32]) -> Self {
        // SAFETY: the features are present, and the mask keeps the load within the slice.
        let lanes = unsafe { _mm512_maskz_loadu_ps(first_bits(values.len()), values.as_ptr()) };
        Self(f32x16::simd_from(Self::token(), lanes))
    }

    #[inline(always)]
    fn store_short(self, values: &mut [f32]) {
        // SAFETY: as in `load_short`.
        unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr(), first_bits(values.len()), self.0.into()) };
    }

    #[inline(always)]
    fn stream(self, _: &Streaming, line: &mut [f32; LANES]) {
        if !line.as_ptr().addr().is_multiple_of(CACHE_LINE) {
            return *line = self.to_array();
        }
        // SAFETY: the features are present, the line is ours and aligned, and dropping `Streaming` is the fence.
        unsafe { _mm512_stream_ps(line.as_mut_ptr(), self.0.into()) };
    }
}
