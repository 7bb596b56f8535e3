//! One opened device: its queue and its fault record.

use std::ptr;

use kernary_core::Result;
use kernary_core::backend::Stream;

use super::{Handle, Object, Runtime};
use crate::FaultRecord;

/// One opened device. Its memory, graphs and kernels each keep it alive.
pub struct Context<R: Runtime> {
    /// The name that opens the device.
    pub name: String,
    runtime: R,
    stream: Handle<Object>,
    fault: Handle<*mut FaultRecord>,
    pub(super) fault_address: u64,
}

impl<R: Runtime> Context<R> {
    /// Gives the device a queue and a fault record.
    pub fn open(name: String, runtime: R) -> Result<Self> {
        let (stream, fault) = (Handle(ptr::null_mut()), Handle(ptr::null_mut()));
        let mut opened = Self { name, runtime, stream, fault, fault_address: 0 };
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

    pub(super) fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.runtime.wait(self.queue()) }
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
            runtime.wait(self.queue())?;
            runtime.destroy_stream(self.queue())?;
            runtime.free_mapped(self.fault.0.cast())
        });
    }
}
