//! Device memory, whose handles are host addresses.

use std::{mem, ptr, slice};

use kernary_core::backend::{Allocation, MAX_ALIGNMENT, Mem};
use kernary_core::{Error, Result};

use crate::queue::Queue;

#[derive(Clone)]
#[repr(C, align(16))]
struct Block([u8; MAX_ALIGNMENT]);

pub struct Buffer {
    blocks: Vec<Block>,
    address: u64,
    queue: Queue,
}

impl Buffer {
    pub fn zeroed(bytes: usize, queue: &Queue) -> Result<Self> {
        let (mut blocks, count) = (Vec::new(), bytes.div_ceil(MAX_ALIGNMENT));
        blocks.try_reserve_exact(count).map_err(|_| Error::out_of_memory(crate::NAME, bytes))?;
        blocks.resize(count, Block([0; MAX_ALIGNMENT]));
        Ok(Self { address: blocks.as_mut_ptr().expose_provenance() as u64, blocks, queue: queue.clone() })
    }
}

impl Allocation for Buffer {
    fn handle(&self) -> u64 {
        self.address
    }
}

impl Drop for Buffer {
    /// Queued work may still use the memory, so it is freed in its turn.
    fn drop(&mut self) {
        let blocks = mem::take(&mut self.blocks);
        _ = self.queue.push(|| drop(blocks));
    }
}

/// # Safety
/// Elements `start..start + len` of `mem` must be live `T`s that nothing writes meanwhile.
pub unsafe fn elements<'a, T>(mem: Mem, start: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for them.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer(mem, start), len) } }
}

/// # Safety
/// As for [`elements`], and nothing may read them either.
pub unsafe fn elements_mut<'a, T>(mem: Mem, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for them.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(pointer(mem, start), len) } }
}

fn pointer<T>(mem: Mem, index: usize) -> *mut T {
    ptr::with_exposed_provenance_mut::<T>(mem.address() as usize).wrapping_add(index)
}
