//! Host memory as device memory.
#![allow(unsafe_code, reason = "this is the allocator")]

mod block;
mod idle;
mod limit;

use std::ptr;
use std::sync::{Mutex, PoisonError};

use block::Block;
pub(crate) use block::ask_for_huge_pages;
use idle::Idle;
use kernary_core::backend::{Allocation, Mem};
use kernary_core::{Error, Result};
pub(crate) use limit::usable_bytes;

use crate::NAME;
use crate::simd::Isa;

/// Only ever tried on the usual paths, since a forked child may find it locked for good.
static IDLE: Mutex<Idle> = Mutex::new(Idle::new());

pub(crate) fn pointer(mem: Mem) -> *mut u8 {
    ptr::with_exposed_provenance_mut(mem.address() as usize)
}

/// Frees the blocks that are kept for reuse, unless another thread is busy with them.
pub(crate) fn release_idle() {
    if let Ok(mut idle) = IDLE.try_lock() {
        idle.clear();
    }
}

/// Frees the idle blocks before it reports that `bytes` cannot be had.
fn making_room<T>(bytes: usize, attempt: impl Fn() -> Option<T>) -> Result<T> {
    let again = || {
        let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
        idle.clear();
        attempt()
    };
    attempt().or_else(again).ok_or_else(|| Error::out_of_memory(NAME, bytes))
}

/// Zeros for a task's own use.
pub(crate) fn workspace(len: usize) -> Result<Vec<f32>> {
    making_room(len * size_of::<f32>(), || bytemuck::try_zeroed_vec(len).ok())
}

/// A tensor's memory, which starts on a cache line. The block is absent only while it is being dropped.
pub(crate) struct Buffer(Option<Block>);

impl Buffer {
    pub(crate) fn zeroed(isa: Isa, bytes: usize) -> Result<Self> {
        let reused = if Idle::suits(bytes) {
            IDLE.try_lock().ok().and_then(|mut idle| idle.take(bytes))
        } else {
            None
        };
        let Some(mut block) = reused else {
            return making_room(bytes, || Block::zeroed(bytes)).map(|block| Self(Some(block)));
        };
        block.clear(isa, bytes);
        Ok(Self(Some(block)))
    }
}

impl Allocation for Buffer {
    fn handle(&self) -> u64 {
        self.0.as_ref().map_or(0, |block| block.start().expose_provenance() as u64)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(block) = self.0.take().filter(|block| Idle::suits(block.len()))
            && let Ok(mut idle) = IDLE.try_lock()
        {
            idle.keep(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::block::LIMIT;
    use super::*;
    use crate::streaming::CACHE_LINE;

    /// One test, because the idle blocks are the process's.
    #[test]
    fn buffers_are_zero_when_reused_and_given_back_when_memory_runs_out() {
        for bytes in [0, 1, (5 << 20) + 3, (17 << 20) + 3] {
            let mut handles = Vec::new();
            for _ in 0..2 {
                let buffer = Buffer::zeroed(Isa::best(), bytes).unwrap();
                assert_eq!(buffer.handle() % CACHE_LINE as u64, 0);
                // SAFETY: the buffer is ours, and has this many bytes.
                let contents =
                    unsafe { std::slice::from_raw_parts_mut(pointer(Mem::new(buffer.handle())), bytes) };
                assert!(contents.iter().all(|byte| *byte == 0));
                contents.fill(7);
                handles.push(buffer.handle());
            }
            assert!(handles[0] == handles[1] || !Idle::suits(bytes));
        }
        assert!(IDLE.lock().unwrap().bytes() > 0);
        for bytes in [usize::MAX, isize::MAX as usize, LIMIT.saturating_add(1)] {
            assert!(matches!(Buffer::zeroed(Isa::best(), bytes), Err(Error::OutOfMemory { .. })));
        }
        assert_eq!(IDLE.lock().unwrap().bytes(), 0);
        assert!(Buffer::zeroed(Isa::best(), 5 << 20).is_ok());
    }
}
