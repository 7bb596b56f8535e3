//! Asking for memory before it is needed.
//!
//! A kernel that makes several passes over a row would otherwise wait for memory in the first and leave it idle in
//! the rest.

use crate::simd::LANES;

/// A place in a row that a later pass will touch. Any address will do, since nothing is read from it.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    address: *const u8,
    /// The bytes in a vector's worth of elements.
    step: usize,
}

impl Ahead {
    #[inline]
    pub(crate) fn new(address: *const u8, element_size: usize) -> Self {
        Self { address, step: LANES.wrapping_mul(element_size) }
    }

    /// Moves half as far at each step, so that two passes can share a row and memory is never idle.
    #[inline]
    pub(crate) fn halved(self) -> Self {
        Self { step: self.step / 2, ..self }
    }

    /// Asks for a vector's worth of elements, and moves past them.
    #[inline(always)]
    pub(crate) fn fetch(&mut self) {
        line(self.address);
        self.address = self.address.wrapping_add(self.step);
    }
}

/// Asks for the cache line at `address`. Only x86-64 has a stable way to.
#[inline(always)]
#[allow(unsafe_code, unused_variables, reason = "the intrinsic takes a pointer, and other targets have none")]
pub(crate) fn line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it neither faults nor changes what a program sees.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}
