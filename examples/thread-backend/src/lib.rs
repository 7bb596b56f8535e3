//! A backend for kernary whose device is one thread of the host.

mod embedding;
mod grad_norm;
mod memory;
mod queue;
mod softmax;

use kernary_core::backend::{Accelerator, Allocation, DeviceInfo, Mem};
use kernary_core::{Device, Fault, Result, Target};

use crate::memory::{Buffer, elements, elements_mut};
use crate::queue::Queue;

const NAME: &str = "thread";

pub fn open() -> Device {
    let queue = Queue::start();
    let kernels = [softmax::define, grad_norm::define, embedding::define].map(|define| define(queue.clone()));
    let info = DeviceInfo::new(NAME, "One host thread", std::env::consts::ARCH);
    Device::new(Thread { info, target: Target::new(NAME, kernels.into()), queue })
}

struct Thread {
    info: DeviceInfo,
    target: Target,
    queue: Queue,
}

// SAFETY: writes, kernels and frees pass through one queue, and a read waits for it. Each kernel keeps to its
// layouts and scratch, and checks an index before it uses it.
unsafe impl Accelerator for Thread {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Buffer::zeroed(bytes, &self.queue)?))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        let staged = src.to_vec();
        // SAFETY: `dst` is the caller's alone now, and its later uses follow this job.
        self.queue.push(move || unsafe { elements_mut(dst, 0, staged.len()) }.copy_from_slice(&staged))
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        self.queue.wait()?;
        // SAFETY: the caller borrows `src`, and the work that wrote it has finished.
        dst.copy_from_slice(unsafe { elements(src, 0, dst.len()) });
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.wait()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.queue.take_fault()
    }
}
