//! The trait, on a [`Runtime`].

use std::sync::Arc;
use std::time::Duration;

use kernary_core::backend::{
    Accelerator, Alarm, Allocation, DeviceInfo, Library, Mark, Mem, Recording, Stream,
};
use kernary_core::{Fault, Result, Target};

use super::event::{self, Event};
use super::graph::Graph;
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
        Ok(Box::new(Memory::zeroed(&self.context, bytes)?))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for `dst`.
        let write = |runtime: &R| unsafe { runtime.write(dst.address(), src, self.context.queue()) };
        if R::WRITE_WAITS {
            return self.context.wait_with(write);
        }
        let _entered = self.context.enter()?;
        self.context.alarm.check().and_then(|()| write(self.context.runtime()))
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `src`.
        self.context.wait_with(|runtime| unsafe { runtime.read(src.address(), dst, self.context.queue()) })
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

    unsafe fn replays_on(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.context.runtime().replays_on(self.context.stream(stream)) }
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        event::time(&self.context, work)
    }

    fn with_queue(&self, work: &mut dyn FnMut(u64) -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        work(self.context.queue() as u64)
    }

    fn alarm(&self) -> Result<&Alarm> {
        Ok(&self.context.alarm)
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        Ok(Box::new(Event::recorded(Arc::clone(&self.context))?))
    }

    /// Other memory than a pool's is within reach of any peer that asks the vendor for it.
    fn share_memory_with(&self, peer: &DeviceInfo) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the device is entered.
        self.context.runtime().pool().map_or(Ok(()), |pool| unsafe { pool.share_with(peer) })
    }

    fn collective_library(&self) -> Result<Library> {
        self.context.runtime().collective_library()
    }
}
