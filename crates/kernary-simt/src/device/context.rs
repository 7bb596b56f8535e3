//! One opened device: its queue, its idle memory and its fault record.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kernary_core::Result;
use kernary_core::backend::{Alarm, Stream};

use super::event::Event;
use super::idle_blocks::IdleBlocks;
use super::{Handle, Object, Runtime};
use crate::FaultRecord;

/// One opened device. Its memory, graphs and kernels each keep it alive.
pub struct Context<R: Runtime> {
    /// The name that opens the device.
    pub name: String,
    /// The device's total memory.
    pub memory_bytes: usize,
    runtime: R,
    stream: Handle<Object>,
    pub(super) alarm: Alarm,
    idle_blocks: Mutex<IdleBlocks>,
    fault: Handle<*mut FaultRecord>,
    pub(super) fault_address: u64,
}

impl<R: Runtime> Context<R> {
    /// Gives the device a queue and a fault record.
    pub fn open(name: String, runtime: R) -> Result<Self> {
        let (stream, fault) = (Handle(ptr::null_mut()), Handle(ptr::null_mut()));
        let (memory_bytes, (alarm, idle_blocks)) = (runtime.memory_bytes()?, Default::default());
        let mut opened =
            Self { name, memory_bytes, runtime, stream, alarm, idle_blocks, fault, fault_address: 0 };
        // SAFETY: the device is entered, and the record is initialized before any use.
        unsafe {
            let _entered = opened.enter()?;
            opened.stream.0 = opened.runtime.create_stream()?;
            let record = opened.runtime.alloc_mapped(size_of::<FaultRecord>())?;
            opened.fault.0 = record.cast();
            opened.fault.0.write(FaultRecord::default());
            opened.fault_address = opened.runtime.mapped_address(record)?;
        }
        Ok(opened)
    }

    /// The vendor's side of the device.
    pub fn runtime(&self) -> &R {
        &self.runtime
    }

    /// See [`Runtime::enter`].
    pub fn enter(&self) -> Result<R::Entered> {
        self.runtime.enter()
    }

    /// The device's own queue.
    pub(super) fn queue(&self) -> Object {
        self.stream.0
    }

    /// The vendor's handle for `stream`.
    pub fn stream(&self, stream: Stream) -> Object {
        if let Stream::Raw(handle) = stream { handle as usize as Object } else { self.queue() }
    }

    /// Makes a call that waits for the queue, in such a way that the alarm ends the wait.
    pub(super) fn wait_with<T>(&self, call: impl FnOnce(&R) -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        if self.alarm.is_armed() {
            self.alarm.check()?;
            self.alarm.wait_for(&Event::recorded(self)?)?;
        }
        let outcome = call(&self.runtime);
        // Another thread may have queued a collective meanwhile, whose abort looks like success.
        self.alarm.check().and(outcome)
    }

    /// Waits for the queue, and gives idle memory back, as a vendor's pool does.
    pub(super) fn synchronize(&self) -> Result<()> {
        // Work on a block that falls idle during the wait may be queued behind it.
        let blocks = self.idle_blocks().take_all();
        // SAFETY: the stream lives as long as `self`.
        let waited = self.wait_with(|runtime| unsafe { runtime.wait(self.queue()) });
        for block in blocks {
            match waited {
                // SAFETY: nothing else has the block, and its work has finished.
                Ok(()) => self.clean_up(|runtime| unsafe { runtime.free(block.address) }),
                Err(_) => self.idle_blocks().insert(block),
            }
        }
        waited
    }

    pub(super) fn idle_blocks(&self) -> MutexGuard<'_, IdleBlocks> {
        self.idle_blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn fault(&self) -> &FaultRecord {
        // SAFETY: `open` initialized the record, which lives as long as `self` and is all atomics.
        unsafe { &*self.fault.0 }
    }

    /// Enters the device and runs a destructor's calls, whose failure nobody could act on.
    pub fn clean_up(&self, release: impl FnOnce(&R) -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_entered| release(&self.runtime)) {
            log::debug!("{}: {error}", self.name);
        }
    }
}

impl<R: Runtime> Drop for Context<R> {
    fn drop(&mut self) {
        if self.stream.0.is_null() {
            return;
        }
        // SAFETY: this owns both handles, and the wait ends all work that could write the record.
        self.clean_up(|runtime| unsafe {
            self.synchronize()?;
            runtime.destroy_stream(self.queue())?;
            runtime.free_mapped(self.fault.0.cast())
        });
    }
}
