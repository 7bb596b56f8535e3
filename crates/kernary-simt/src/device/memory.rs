//! Device memory.

use std::sync::Arc;

use kernary_core::backend::Allocation;
use kernary_core::{Error, Result};

use super::idle_blocks::Block;
use super::{Context, Runtime};

/// Idle blocks may hold one in so many of the device's bytes.
const IDLE_SHARE: usize = 8;

pub(super) struct Memory<R: Runtime> {
    context: Arc<Context<R>>,
    /// At address 0 for no bytes.
    block: Block,
}

impl<R: Runtime> Memory<R> {
    pub fn zeroed(context: &Arc<Context<R>>, bytes: usize) -> Result<Self> {
        let mut memory = Self { context: Arc::clone(context), block: Block::default() };
        if bytes == 0 {
            return Ok(memory);
        }
        let (_entered, runtime, queue) = (context.enter()?, context.runtime(), context.queue());
        let new = |address: Option<u64>| {
            let address = address.ok_or_else(|| Error::out_of_memory(&context.name, bytes))?;
            Ok::<_, Error>(Block { bytes, address })
        };
        // SAFETY: the device is entered, and the bytes that are zeroed are new, or were last used on this queue.
        unsafe {
            memory.block = match runtime.pool() {
                // A pool would take all that is free before it failed, or reject the size as invalid.
                _ if bytes > context.memory_bytes => new(None)?,
                Some(pool) => new(pool.alloc_on(queue, bytes)?)?,
                None => {
                    let idle = context.idle_blocks().take(bytes);
                    idle.map_or_else(|| new(runtime.alloc(bytes)?), Ok)?
                }
            };
            runtime.zero(memory.block.address, bytes, queue)?;
        }
        Ok(memory)
    }
}

impl<R: Runtime> Allocation for Memory<R> {
    fn handle(&self) -> u64 {
        self.block.address
    }
}

impl<R: Runtime> Drop for Memory<R> {
    fn drop(&mut self) {
        let Self { context, block } = self;
        if block.address == 0 {
            return;
        }
        if let Some(pool) = context.runtime().pool() {
            // SAFETY: this owns the memory, which is freed after the work already queued.
            return context.clean_up(|_| unsafe { pool.free_on(context.queue(), block.address) });
        }
        context.idle_blocks().insert(*block);
        if context.idle_blocks().bytes() > context.memory_bytes / IDLE_SHARE && context.alarm.check().is_ok()
        {
            context.clean_up(|_| context.synchronize());
        }
    }
}
