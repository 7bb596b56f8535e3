//! Memory between pages that fault.

use std::ptr;

use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE, c_int};

use crate::status::{OUT_OF_MEMORY, Result, require};

pub(crate) const PAGE: usize = 4096;
/// Wide enough to catch an access that is some rows off.
const GUARD: usize = 1 << 20;
/// A signalling NaN as f16, bf16 and f32, and far from any index as an integer.
pub(crate) const GARBAGE: [u8; 2] = [0xa5, 0xff];

/// Bytes that end as close to a guard as their alignment allows.
pub(crate) struct Pages {
    /// The first usable page, and the size of them all.
    start: usize,
    mapped: usize,
    pub address: usize,
    pub bytes: usize,
}

impl Pages {
    /// `alignment` is a power of two up to a page.
    pub fn new(bytes: usize, alignment: usize) -> Result<Self> {
        let (mapped, flags) = (bytes.next_multiple_of(PAGE), MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
        // SAFETY: a new anonymous mapping touches no other.
        let base = unsafe { libc::mmap(ptr::null_mut(), mapped + 2 * GUARD, PROT_NONE, flags, -1, 0) };
        require!(base != libc::MAP_FAILED, OUT_OF_MEMORY, "the host cannot map {bytes} bytes");
        let start = base as usize + GUARD;
        let pages =
            Self { start, mapped, address: start + mapped - bytes.next_multiple_of(alignment), bytes };
        pages.allow(PROT_READ | PROT_WRITE)?;
        Ok(pages)
    }

    pub fn allow(&self, access: c_int) -> Result {
        self.allow_part(0, self.mapped, access)
    }

    /// `offset` counts from the first page, and is a multiple of the page size.
    pub fn allow_part(&self, offset: usize, bytes: usize, access: c_int) -> Result {
        assert!(offset + bytes <= self.mapped);
        // SAFETY: the pages are this mapping's, and no reference to them outlives a method's borrow.
        let status = unsafe { libc::mprotect((self.start + offset) as _, bytes, access) };
        require!(status == 0, OUT_OF_MEMORY, "the host allows no more mappings");
        Ok(())
    }

    /// Gives the memory back but keeps the addresses, so that a late access faults.
    pub fn retire(&mut self) -> Result {
        // SAFETY: as in `allow_part`.
        unsafe { libc::madvise(self.start as _, self.mapped, libc::MADV_DONTNEED) };
        self.allow(PROT_NONE)
    }

    /// The slack before the bytes, the bytes, and the slack after them. Access must be allowed.
    pub fn parts(&mut self) -> [&mut [u8]; 3] {
        // SAFETY: the mapping is this value's, and no kernel runs while the host holds the borrow.
        let all = unsafe { std::slice::from_raw_parts_mut(self.start as *mut u8, self.mapped) };
        let (before, rest) = all.split_at_mut(self.address - self.start);
        let (bytes, after) = rest.split_at_mut(self.bytes);
        [before, bytes, after]
    }

    pub fn fill_with_garbage(&mut self) {
        self.parts().into_iter().for_each(fill_with_garbage);
    }

    /// Whether both slacks still hold what `fill_with_garbage` put there.
    pub fn is_slack_intact(&mut self) -> bool {
        const UNTOUCHED: &[u8] = [GARBAGE; PAGE / 2].as_flattened();
        let [before, _, after] = self.parts();
        UNTOUCHED.starts_with(before) && UNTOUCHED.starts_with(after)
    }
}

pub(crate) fn fill_with_garbage(bytes: &mut [u8]) {
    let (pairs, rest) = bytes.as_chunks_mut();
    pairs.fill(GARBAGE);
    rest.fill(GARBAGE[0]);
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this unmaps what `new` mapped.
        unsafe { libc::munmap((self.start - GUARD) as _, self.mapped + 2 * GUARD) };
    }
}
