//! One opened device: its context, its queue and its fault record.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUstream};
use kernary_core::backend::Stream;
use kernary_core::{Error, Result};
use kernary_simt::FaultRecord;

use crate::architecture::Version;
use crate::driver::{self, call};

/// A driver handle, which the driver lets any thread use.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: the driver's and cuBLASLt's objects are thread-safe as this crate uses them.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(crate) struct Context {
    pub name: String,
    pub driver_version: Version,
    device: CUdevice,
    /// The primary context, which other CUDA libraries share. It is never released: captured graphs may
    /// point into its modules.
    context: Handle<CUcontext>,
    stream: Handle<CUstream>,
    fault: Handle<*mut FaultRecord>,
    pub fault_address: u64,
}

/// While this lives, the context is current on this thread. The caller's own is restored afterwards.
pub(crate) struct Entered {
    pushed: bool,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Self> {
        let (driver, name) = (driver::get()?, format!("cuda:{ordinal}"));
        if ordinal >= driver.device_count {
            return Err(Error::unavailable(
                name,
                format!("the last device is cuda:{}", driver.device_count - 1),
            ));
        }
        let mut opened = Self {
            name,
            driver_version: driver.version,
            device: 0,
            context: Handle(ptr::null_mut()),
            stream: Handle(ptr::null_mut()),
            fault: Handle(ptr::null_mut()),
            fault_address: 0,
        };
        // SAFETY: every pointer is to a live field, and the record is initialized before any use.
        unsafe {
            call!(cuDeviceGet(&mut opened.device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut opened.context.0, opened.device))?;
            let _entered = opened.enter()?;
            opened.stream.0 = opened.new_stream()?;
            let mut record = ptr::null_mut();
            call!(cuMemHostAlloc(&mut record, size_of::<FaultRecord>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            opened.fault.0 = record.cast();
            opened.fault.0.write(FaultRecord::default());
            call!(cuMemHostGetDevicePointer_v2(&mut opened.fault_address, record, 0))?;
        }
        Ok(opened)
    }

    pub fn enter(&self) -> Result<Entered> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is retained for good.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            let pushed = current != self.context.0;
            if pushed {
                call!(cuCtxPushCurrent_v2(self.context.0))?;
            }
            Ok(Entered { pushed })
        }
    }

    /// A stream that does not wait for the default one. The context must be entered.
    pub fn new_stream(&self) -> Result<CUstream> {
        let mut stream = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(stream)
    }

    /// The device's own queue.
    pub fn queue(&self) -> CUstream {
        self.stream.0
    }

    pub fn stream(&self, stream: Stream) -> CUstream {
        if let Stream::Raw(handle) = stream { handle as usize as CUstream } else { self.queue() }
    }

    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(cuStreamSynchronize(self.queue())) }
    }

    pub fn fault(&self) -> &FaultRecord {
        // SAFETY: `open` initialized the record, which lives as long as `self` and is all atomics.
        unsafe { &*self.fault.0 }
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value as usize)
    }

    pub fn model(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the length leaves the last byte as a terminator.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn memory_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the driver writes one size.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.device))? };
        Ok(bytes)
    }

    /// Runs a destructor's driver calls, whose failure nobody could act on.
    pub fn clean_up(&self, release: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_entered| release()) {
            log::debug!("{}: {error}", self.name);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.stream.0.is_null() {
            return;
        }
        // SAFETY: this owns both handles, and the wait ends all work that could write the record.
        self.clean_up(|| unsafe {
            call!(cuStreamSynchronize(self.queue()))?;
            call!(cuStreamDestroy_v2(self.queue()))?;
            call!(cuMemFreeHost(self.fault.0.cast()))
        });
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on the same thread.
            unsafe { driver::api::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}
