//! The element types of matrix products.

use std::arch::x86_64::{
    _mm_cvtph_ps, _mm_cvtps_ph, _mm_cvtsi32_si128, _mm_cvtsi128_si32, _mm_cvtss_f32, _mm_set_ss,
};

/// `__Element` in builtins.h.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    F16,
    Bf16,
    F32,
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Element `index` of the array at `address`, or zero in place of a subnormal one if it `flushes`.
    ///
    /// # Safety
    /// The element must be readable.
    pub unsafe fn read(self, address: usize, index: usize, flushes: bool) -> f32 {
        let at = address + index * self.bytes();
        // SAFETY: the caller vouches for the element, and the runtime starts only on a host with F16C.
        let (value, least_normal) = unsafe {
            let half = || (at as *const u16).read_unaligned();
            match self {
                Self::F16 => (_mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half().into()))), 1.0 / 16384.0),
                Self::Bf16 => (f32::from_bits(u32::from(half()) << 16), f32::MIN_POSITIVE),
                Self::F32 => ((at as *const f32).read_unaligned(), f32::MIN_POSITIVE),
            }
        };
        if flushes && value.abs() < least_normal { 0f32.copysign(value) } else { value }
    }

    /// Rounds to nearest, ties to even.
    ///
    /// # Safety
    /// The element must be writable.
    pub unsafe fn write(self, address: usize, index: usize, value: f32) {
        let (at, bits) = (address + index * self.bytes(), value.to_bits());
        // SAFETY: as in `read`.
        unsafe {
            let half = match self {
                Self::F16 => _mm_cvtsi128_si32(_mm_cvtps_ph::<0>(_mm_set_ss(value))) as u16,
                Self::Bf16 if value.is_nan() => 0x7fff,
                Self::Bf16 => ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16,
                Self::F32 => return (at as *mut f32).write_unaligned(value),
            };
            (at as *mut u16).write_unaligned(half);
        }
    }
}

/// Zero in place of a subnormal number.
pub(crate) fn flushed(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}
