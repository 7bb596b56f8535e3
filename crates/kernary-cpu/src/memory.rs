//! Host memory as device memory.
#![allow(unsafe_code, reason = "this is the allocator")]

use std::alloc::{self, Layout};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use kernary_core::backend::{Allocation, Mem};
use kernary_core::{Error, Result};

use crate::NAME;

const CACHE_LINE: usize = 64;

/// The bytes in every live [`Buffer`].
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Most systems grant more than they have and kill the process when it is touched, so we refuse first.
static LIMIT: LazyLock<usize> =
    LazyLock::new(|| usable_bytes().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX));

/// The memory that this process can have, where the system tells.
pub(crate) fn usable_bytes() -> Option<u64> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let container = if cfg!(target_os = "linux") { cgroup_limit(read) } else { None };
    physical_bytes().into_iter().chain(container).min()
}

/// The tightest memory limit of our control groups and their ancestors, in either version of the hierarchy.
fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| read(&Path::new(root).join(group).join(file))?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The size of the machine's memory, where the system tells.
fn physical_bytes() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "android", target_os = "macos", target_os = "freebsd"))]
    {
        // SAFETY: `sysconf` takes any name and touches no memory of ours.
        let query = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
        query(libc::_SC_PHYS_PAGES)?.checked_mul(query(libc::_SC_PAGESIZE)?)
    }
    #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "macos", target_os = "freebsd")))]
    None
}

pub(crate) fn pointer(mem: Mem) -> *mut u8 {
    ptr::with_exposed_provenance_mut(mem.address() as usize)
}

/// Zeros for a task's own use.
pub(crate) fn workspace(len: usize) -> Result<Vec<f32>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(NAME, len * size_of::<f32>()))
}

/// Memory that starts on a cache line.
pub(crate) struct Buffer {
    block: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a buffer owns its block and never reads or writes it.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        let failure = || Error::out_of_memory(NAME, bytes);
        // Aligned by padding: asked for a large alignment, the allocator clears pages that are already zero.
        let layout = Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).map_err(|_| failure())?;
        let reserve = |held: usize| held.checked_add(layout.size()).filter(|total| *total <= *LIMIT);
        HELD.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve).map_err(|_| failure())?;
        // SAFETY: the padding makes the size non-zero.
        let Some(block) = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }) else {
            HELD.fetch_sub(layout.size(), Ordering::Relaxed);
            return Err(failure());
        };
        let buffer = Self { block, layout };
        #[cfg(target_os = "linux")]
        buffer.ask_for_huge_pages();
        Ok(buffer)
    }

    /// Faulting in a fresh output one small page at a time costs more than most kernels do.
    #[cfg(target_os = "linux")]
    fn ask_for_huge_pages(&self) {
        const HUGE_PAGE: usize = 2 << 20;
        let start = self.block.addr().get().next_multiple_of(HUGE_PAGE);
        let end = (self.block.addr().get() + self.layout.size()) / HUGE_PAGE * HUGE_PAGE;
        if start < end {
            let first = self.block.as_ptr().with_addr(start);
            // SAFETY: the range lies in our block, and this advice changes no contents, even if refused.
            unsafe { libc::madvise(first.cast(), end - start, libc::MADV_HUGEPAGE) };
        }
    }
}

impl Allocation for Buffer {
    fn handle(&self) -> u64 {
        self.block.as_ptr().expose_provenance().next_multiple_of(CACHE_LINE) as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the block came from the global allocator with this layout.
        unsafe { alloc::dealloc(self.block.as_ptr(), self.layout) };
        HELD.fetch_sub(self.layout.size(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_control_group_sets_the_limit() {
        let limit = |groups: &str| {
            let files = [
                ("/proc/self/cgroup", groups),
                ("/sys/fs/cgroup/pod/job/memory.max", "max\n"),
                ("/sys/fs/cgroup/pod/memory.max", "4096\n"),
                ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n"),
            ];
            cgroup_limit(|path| files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into()))
        };
        assert_eq!(limit("0::/pod/job\n"), Some(4096));
        assert_eq!(limit("5:cpu:/pod\n4:memory:/seen/from/the/host\n0::/\n"), Some(8192));
        assert_eq!(limit("0::/\n"), None);
    }

    #[test]
    fn requests_beyond_the_machine_fail_and_leave_the_allocator_usable() {
        for bytes in [usize::MAX, isize::MAX as usize, LIMIT.saturating_add(1)] {
            assert!(matches!(Buffer::zeroed(bytes), Err(Error::OutOfMemory { .. })));
        }
        for bytes in [0, 1, 5 << 20] {
            assert_eq!(Buffer::zeroed(bytes).unwrap().handle() % CACHE_LINE as u64, 0);
        }
    }
}
