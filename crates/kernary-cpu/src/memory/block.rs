//! Blocks from the system's allocator, counted against what the process can have.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::usable_bytes;
use crate::parallel;
use crate::simd::{Isa, LANES, Vector, vectorized};
use crate::streaming::{CACHE_LINE, Streaming};

/// The bytes in every [`Block`].
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Most systems grant more than they have and kill the process when it is touched, so we refuse first.
pub(super) static LIMIT: LazyLock<usize> =
    LazyLock::new(|| usable_bytes().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX));

pub(super) struct Block {
    padded: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns its memory, and touches it only under `&mut self`.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

impl Block {
    pub(super) fn zeroed(bytes: usize) -> Option<Self> {
        // Aligned by padding: asked for a large alignment, the allocator clears pages that are already zero.
        let layout = Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).ok()?;
        let reserve = |held: usize| held.checked_add(layout.size()).filter(|total| *total <= *LIMIT);
        HELD.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve).ok()?;
        // SAFETY: the padding makes the size non-zero.
        let Some(padded) = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }) else {
            HELD.fetch_sub(layout.size(), Ordering::Relaxed);
            return None;
        };
        ask_for_huge_pages(padded.as_ptr(), layout.size());
        Some(Self { padded, layout })
    }

    /// On a cache line.
    pub(super) fn start(&self) -> *mut u8 {
        self.padded.as_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }

    pub(super) fn len(&self) -> usize {
        self.layout.size() - CACHE_LINE
    }

    /// Zeroes the first `bytes`, on the current threads.
    pub(super) fn clear(&mut self, isa: Isa, bytes: usize) {
        assert!(bytes <= self.len());
        // SAFETY: they lie in our block, which was zeroed when it was made and which no tensor has now.
        let contents = unsafe { std::slice::from_raw_parts_mut(self.start(), bytes) };
        parallel::for_each(bytes / size_of::<f32>(), contents.chunks_mut(1 << 19), |part| {
            let Some(streaming) = Streaming::of(isa, bytes) else { return part.fill(0) };
            let (lines, rest) = part.as_chunks_mut::<CACHE_LINE>();
            stream_zeros(isa, &streaming, bytemuck::cast_slice_mut(lines));
            rest.fill(0);
        });
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the memory came from the global allocator with this layout.
        unsafe { alloc::dealloc(self.padded.as_ptr(), self.layout) };
        HELD.fetch_sub(self.layout.size(), Ordering::Relaxed);
    }
}

vectorized! {
    fn stream_zeros(streaming: &Streaming, lines: &mut [[f32; LANES]]) {
        lines.iter_mut().for_each(|line| V::zero().stream(streaming, line));
    }
}

/// Faulting in a fresh output one small page at a time costs more than most kernels do.
#[cfg(target_os = "linux")]
pub(crate) fn ask_for_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (first, end) =
        (start.addr().next_multiple_of(HUGE_PAGE), (start.addr() + bytes) / HUGE_PAGE * HUGE_PAGE);
    if first < end {
        // SAFETY: this advice changes no contents and no rights, whatever the range and even if it is refused.
        unsafe { libc::madvise(start.with_addr(first).cast(), end - first, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn ask_for_huge_pages(_: *mut u8, _: usize) {}
