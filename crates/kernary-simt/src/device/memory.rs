//! Device memory.

use std::sync::Arc;

use kernary_core::backend::Allocation;
use kernary_core::{Error, Result};

use super::{Context, Runtime};

pub(super) struct Memory<R: Runtime> {
    context: Arc<Context<R>>,
    /// 0 for no bytes.
    address: u64,
    /// Whether it came from the stream-ordered pool, which frees without waiting.
    is_pooled: bool,
}

impl<R: Runtime> Memory<R> {
    pub fn zeroed(context: &Arc<Context<R>>, bytes: usize, is_pooled: bool) -> Result<Self> {
        let mut memory = Self { context: Arc::clone(context), address: 0, is_pooled };
        if bytes == 0 {
            return Ok(memory);
        }
        let (_entered, runtime, queue) = (context.enter()?, context.runtime(), context.queue());
        // SAFETY: the device is entered, and the bytes that are zeroed were just allocated, on this queue.
        unsafe {
            let address = runtime.alloc(bytes, is_pooled.then_some(queue))?;
            memory.address = address.ok_or_else(|| Error::out_of_memory(&context.name, bytes))?;
            runtime.zero(memory.address, bytes, queue)?;
        }
        Ok(memory)
    }
}

impl<R: Runtime> Allocation for Memory<R> {
    fn handle(&self) -> u64 {
        self.address
    }
}

impl<R: Runtime> Drop for Memory<R> {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        let queue = self.context.queue();
        // SAFETY: this owns the memory, and either way it is freed after the work already queued.
        self.context.clean_up(|runtime| unsafe {
            if self.is_pooled {
                return runtime.free(self.address, Some(queue));
            }
            runtime.wait(queue)?;
            runtime.free(self.address, None)
        });
    }
}
