//! The trait, on a [`Runtime`].

use std::sync::Arc;
use std::time::Duration;

use kernary_core::backend::{Accelerator, Allocation, DeviceInfo, Library, Mem, Recording, Stream};
use kernary_core::{Error, Fault, Result, Target};

use super::graph::{self, Graph};
use super::memory::Memory;
use super::{Context, Runtime};

/// An opened device with its kernels.
pub struct GpuAccelerator<R: Runtime> {
    /// The device.
    pub context: Arc<Context<R>>,
    /// What it is.
    pub info: DeviceInfo,
    /// Kernels that launch in `context`.
    pub target: Target,
    /// Whether memory comes from a stream-ordered pool.
    pub has_pools: bool,
}

// SAFETY: all work goes to one stream, and the conformance suite holds each kernel to its operands.
unsafe impl<R: Runtime> Accelerator for GpuAccelerator<R> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        // The pool would take all that is free before it failed, or reject the size as invalid.
        if self.info.memory_bytes.is_some_and(|total| bytes as u64 > total) {
            return Err(Error::out_of_memory(&self.info.name, bytes));
        }
        Ok(Box::new(Memory::zeroed(&self.context, bytes, self.has_pools)?))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for `dst`.
        unsafe { self.context.runtime().write(dst.address(), src, self.context.queue()) }
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for `src`.
        unsafe { self.context.runtime().read(src.address(), dst, self.context.queue()) }
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.context.fault().take()
    }

    fn capture(&self, launches: &mut dyn FnMut(Stream) -> Result<()>) -> Result<Option<Box<dyn Recording>>> {
        if !self.context.runtime().has_graphs() {
            return Ok(None);
        }
        Ok(Some(Box::new(Graph::capture(&self.context, launches)?)))
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        graph::time(&self.context, work)
    }

    fn with_queue(&self, work: &mut dyn FnMut(u64) -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        work(self.context.queue() as u64)
    }

    fn collective_library(&self) -> Result<Library> {
        self.context.runtime().collective_library()
    }
}
