//! Stores that go round the caches. An ordinary store first reads its line, which is a third of a copy's traffic.
#![allow(unsafe_code, reason = "their fence is an intrinsic")]

use crate::simd::Isa;

/// An output with more bytes than this would leave the last-level cache before its next use.
const CACHED_BYTES: usize = 16 << 20;

pub(crate) const CACHE_LINE: usize = 64;

/// Permission to [`stream`](crate::simd::Vector::stream). Such stores have no order until this is dropped, so nothing may
/// touch their memory before then.
pub(crate) struct Streaming(());

impl Streaming {
    /// For one task of those that write `bytes` in all, if that is enough to gain and the processor can.
    pub(crate) fn of(isa: Isa, bytes: usize) -> Option<Self> {
        (!matches!(isa, Isa::Portable) && bytes > CACHED_BYTES).then(|| Self(()))
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, and it touches no memory.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}
