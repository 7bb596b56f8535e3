//! Device memory.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use kernary_core::backend::Allocation;
use kernary_core::{Error, Result};

use crate::context::Context;
use crate::driver::{self, api, call};

pub(crate) struct Memory {
    context: Arc<Context>,
    /// 0 for no bytes.
    address: u64,
    /// Whether it came from the stream-ordered pool, which frees without waiting.
    is_pooled: bool,
}

impl Memory {
    pub fn zeroed(context: &Arc<Context>, bytes: usize, is_pooled: bool) -> Result<Self> {
        let mut memory = Self { context: Arc::clone(context), address: 0, is_pooled };
        if bytes == 0 {
            return Ok(memory);
        }
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: the driver writes one address.
        let status = unsafe {
            if is_pooled {
                api::cuMemAllocAsync(&mut address, bytes, context.queue())
            } else {
                api::cuMemAlloc_v2(&mut address, bytes)
            }
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::out_of_memory(&context.name, bytes));
        }
        driver::check("cuMemAlloc", status)?;
        memory.address = address;
        // SAFETY: these bytes were just allocated, on this queue.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, context.queue()))? };
        Ok(memory)
    }
}

impl Allocation for Memory {
    fn handle(&self) -> u64 {
        self.address
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        let queue = self.context.queue();
        // SAFETY: this owns the memory, and either way it is freed after the work already queued.
        self.context.clean_up(|| unsafe {
            if self.is_pooled {
                return call!(cuMemFreeAsync(self.address, queue));
            }
            call!(cuStreamSynchronize(queue))?;
            call!(cuMemFree_v2(self.address))
        });
    }
}
