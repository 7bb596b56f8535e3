//! HIP's calls, on one device.
#![allow(unsafe_code, reason = "HIP's C interface")]

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use kernary_core::backend::Library;
use kernary_core::{Error, Result};
use kernary_simt::device::{self, Object, Pool, Runtime, Version};

use crate::hip::{self, Address, Hip, call};
use crate::library::load_beside;

/// Before this release, destroying a graph does not let a replay finish.
const GRAPHS: Version = Version(6, 2);

pub(crate) type Context = device::Context<Rocm>;

pub(crate) struct Rocm {
    pub hip: &'static Hip,
    ordinal: c_int,
}

pub(crate) struct Entered {
    hip: &'static Hip,
    /// The caller's device, if it was another.
    previous: Option<c_int>,
}

impl Rocm {
    pub fn open(ordinal: usize) -> Result<Context> {
        let (hip, name) = (hip::get()?, format!("rocm:{ordinal}"));
        let last = hip.device_count()? - 1;
        if ordinal > last {
            return Err(Error::unavailable(name, format!("the last device is rocm:{last}")));
        }
        Context::open(name, Self { hip, ordinal: ordinal as c_int })
    }

    pub fn attribute(&self, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: HIP writes one integer.
        unsafe { call!(self.hip, hipDeviceGetAttribute(&mut value, attribute, self.ordinal))? };
        Ok(value as usize)
    }

    pub fn model(&self) -> Result<String> {
        let mut name = [0u8; 257];
        // SAFETY: the length leaves the last byte as a terminator.
        unsafe { call!(self.hip, hipDeviceGetName(name.as_mut_ptr().cast(), 256, self.ordinal))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn target_id(&self) -> Result<String> {
        self.hip.target_id(self.ordinal)
    }
}

/// The handle or address that `make` writes.
pub(crate) fn made(make: impl FnOnce(&mut Object) -> Result<()>) -> Result<Object> {
    let mut object = null_mut();
    make(&mut object).map(|()| object)
}

// SAFETY: each method is HIP's function for the job, and its callers vouch for the arguments.
#[allow(unsafe_op_in_unsafe_fn, reason = "the trait's contract is the argument for every call")]
unsafe impl Runtime for Rocm {
    type Entered = Entered;

    const WRITE_WAITS: bool = true;

    fn enter(&self) -> Result<Entered> {
        let mut current = 0;
        // SAFETY: HIP writes one integer, and checks the ordinal.
        unsafe {
            call!(self.hip, hipGetDevice(&mut current))?;
            let previous = (current != self.ordinal).then_some(current);
            if previous.is_some() {
                call!(self.hip, hipSetDevice(self.ordinal))?;
            }
            Ok(Entered { hip: self.hip, previous })
        }
    }

    fn collective_library(&self) -> Result<Library> {
        load_beside(&self.hip.library, "rccl", &[1], Ok).map_err(|reason| {
            Error::unavailable("RCCL", format!("{reason}. Install it from ROCm {}", self.hip.version))
        })
    }

    unsafe fn create_stream(&self) -> Result<Object> {
        made(|stream| call!(self.hip, hipStreamCreateWithFlags(stream, hip::hipStreamNonBlocking)))
    }

    unsafe fn wait(&self, stream: Object) -> Result<()> {
        call!(self.hip, hipStreamSynchronize(stream))
    }

    unsafe fn destroy_stream(&self, stream: Object) -> Result<()> {
        call!(self.hip, hipStreamDestroy(stream))
    }

    fn memory_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: HIP writes one size.
        unsafe { call!(self.hip, hipDeviceTotalMem(&mut bytes, self.ordinal))? };
        Ok(bytes)
    }

    /// HIP has one, but with ROCm 7 it wipes live memory or crashes on Radeon cards (issues 10943 and 11693 of
    /// ROCm/rocm-systems), and with 6.3 it runs out of memory early (issue 3775 of ROCm/hip).
    fn pool(&self) -> Option<&dyn Pool> {
        None
    }

    unsafe fn alloc(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = null_mut();
        let status = (self.hip.api.hipMalloc)(&mut address, bytes);
        match self.hip.check("hipMalloc", status) {
            Err(_) if status == hip::hipErrorOutOfMemory => Ok(None),
            checked => checked.map(|()| (!address.is_null()).then_some(address as u64)),
        }
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        call!(self.hip, hipFree(address as Address))
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Object) -> Result<()> {
        call!(self.hip, hipMemsetD8Async(address as Address, 0, bytes, stream))
    }

    unsafe fn write(&self, address: u64, src: &[u8], stream: Object) -> Result<()> {
        let host = src.as_ptr().cast_mut().cast();
        call!(self.hip, hipMemcpyHtoDAsync(address as Address, host, src.len(), stream))?;
        // HIP reads pinned memory later, and its way to ask whether memory is pinned differs between releases.
        self.wait(stream)
    }

    unsafe fn read(&self, address: u64, dst: &mut [u8], stream: Object) -> Result<()> {
        if !dst.is_empty() {
            call!(
                self.hip,
                hipMemcpyDtoHAsync(dst.as_mut_ptr().cast(), address as Address, dst.len(), stream)
            )?;
        }
        self.wait(stream)
    }

    unsafe fn alloc_mapped(&self, bytes: usize) -> Result<*mut c_void> {
        // Only in coherent memory does the host see a kernel's writes in their order, and without a wait.
        let flags = hip::hipHostMallocMapped | hip::hipHostMallocCoherent;
        made(|memory| call!(self.hip, hipHostMalloc(memory, bytes, flags)))
    }

    unsafe fn mapped_address(&self, memory: *mut c_void) -> Result<u64> {
        Ok(made(|address| call!(self.hip, hipHostGetDevicePointer(address, memory, 0)))? as u64)
    }

    unsafe fn free_mapped(&self, memory: *mut c_void) -> Result<()> {
        if memory.is_null() { Ok(()) } else { call!(self.hip, hipHostFree(memory)) }
    }

    fn has_graphs(&self) -> bool {
        self.hip.version >= GRAPHS
    }

    unsafe fn begin_capture(&self, stream: Object) -> Result<()> {
        call!(self.hip, hipStreamBeginCapture(stream, hip::hipStreamCaptureModeThreadLocal))
    }

    unsafe fn end_capture(&self, stream: Object, graph: &mut Object) -> Result<()> {
        call!(self.hip, hipStreamEndCapture(stream, graph))
    }

    unsafe fn instantiate(&self, graph: Object) -> Result<Object> {
        made(|executable| call!(self.hip, hipGraphInstantiate(executable, graph, null_mut(), null_mut(), 0)))
    }

    unsafe fn destroy_graph(&self, graph: Object) -> Result<()> {
        if graph.is_null() { Ok(()) } else { call!(self.hip, hipGraphDestroy(graph)) }
    }

    unsafe fn replay(&self, executable: Object, stream: Object) -> Result<()> {
        call!(self.hip, hipGraphLaunch(executable, stream))
    }

    unsafe fn destroy_executable(&self, executable: Object) -> Result<()> {
        call!(self.hip, hipGraphExecDestroy(executable))
    }

    unsafe fn create_event(&self) -> Result<Object> {
        made(|event| call!(self.hip, hipEventCreate(event)))
    }

    unsafe fn record(&self, event: Object, stream: Object) -> Result<()> {
        call!(self.hip, hipEventRecord(event, stream))
    }

    unsafe fn is_reached(&self, event: Object) -> Result<bool> {
        match (self.hip.api.hipEventQuery)(event) {
            hip::hipErrorNotReady => Ok(false),
            status => self.hip.check("hipEventQuery", status).map(|()| true),
        }
    }

    unsafe fn milliseconds_between(&self, start: Object, end: Object) -> Result<f32> {
        let mut milliseconds = 0.0;
        call!(self.hip, hipEventSynchronize(end))?;
        call!(self.hip, hipEventElapsedTime(&mut milliseconds, start, end))?;
        Ok(milliseconds)
    }

    unsafe fn destroy_event(&self, event: Object) -> Result<()> {
        call!(self.hip, hipEventDestroy(event))
    }

    unsafe fn load_module(&self, mut code: Vec<u8>) -> Result<Option<Object>> {
        let mut module = null_mut();
        let status = (self.hip.api.hipModuleLoadData)(&mut module, code.as_mut_ptr().cast());
        match self.hip.check("hipModuleLoadData", status) {
            Err(_) if status == hip::hipErrorOutOfMemory => return Ok(None),
            checked => checked?,
        }
        // Unlike CUDA, HIP keeps a pointer to the code and no copy.
        code.leak();
        Ok(Some(module))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: HIP checks the ordinal.
        if let Some(Err(error)) = self.previous.map(|device| unsafe { call!(self.hip, hipSetDevice(device)) })
        {
            log::warn!("cannot restore the thread's device: {error}");
        }
    }
}
