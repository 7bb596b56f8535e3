//! The driver's calls, on one device.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUresult};
use kernary_core::backend::Library;
use kernary_core::{Error, Result};
use kernary_simt::device::{self, Handle, Object, Runtime, Version};

use crate::driver::{self, api, call};

pub(crate) type Context = device::Context<Cuda>;

pub(crate) struct Cuda {
    pub driver_version: Version,
    device: CUdevice,
    /// The primary context, which other CUDA libraries share. It is never released: captured graphs may
    /// point into its modules.
    context: Handle<CUcontext>,
}

pub(crate) struct Entered {
    pushed: bool,
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Context> {
        let (driver, name) = (driver::get()?, format!("cuda:{ordinal}"));
        if ordinal >= driver.device_count {
            return Err(Error::unavailable(
                name,
                format!("the last device is cuda:{}", driver.device_count - 1),
            ));
        }
        let mut cuda = Self { driver_version: driver.version, device: 0, context: Handle(ptr::null_mut()) };
        // SAFETY: every pointer is to a live field.
        unsafe {
            call!(cuDeviceGet(&mut cuda.device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut cuda.context.0, cuda.device))?;
        }
        Context::open(name, cuda)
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

    /// # Safety
    /// The stream must be live.
    unsafe fn synchronize(&self, stream: Object) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        unsafe { self.wait(stream) }
    }
}

// SAFETY: each method is the driver's function for the job, and its callers vouch for the arguments.
#[allow(unsafe_op_in_unsafe_fn, reason = "the trait's contract is the argument for every call")]
unsafe impl Runtime for Cuda {
    type Entered = Entered;

    fn enter(&self) -> Result<Entered> {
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

    fn collective_library(&self) -> Result<Library> {
        crate::library::nccl(self.driver_version.0).map_err(|reason| Error::unavailable("NCCL", reason))
    }

    unsafe fn create_stream(&self) -> Result<Object> {
        let mut stream = ptr::null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(stream.cast())
    }

    unsafe fn wait(&self, stream: Object) -> Result<()> {
        call!(cuStreamSynchronize(stream.cast()))
    }

    unsafe fn destroy_stream(&self, stream: Object) -> Result<()> {
        call!(cuStreamDestroy_v2(stream.cast()))
    }

    unsafe fn alloc(&self, bytes: usize, pool: Option<Object>) -> Result<Option<u64>> {
        let mut address = 0;
        let status = match pool {
            Some(stream) => api::cuMemAllocAsync(&mut address, bytes, stream.cast()),
            None => api::cuMemAlloc_v2(&mut address, bytes),
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Ok(None);
        }
        driver::check("cuMemAlloc", status)?;
        Ok(Some(address))
    }

    unsafe fn free(&self, address: u64, pool: Option<Object>) -> Result<()> {
        match pool {
            Some(stream) => call!(cuMemFreeAsync(address, stream.cast())),
            None => call!(cuMemFree_v2(address)),
        }
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Object) -> Result<()> {
        call!(cuMemsetD8Async(address, 0, bytes, stream.cast()))
    }

    unsafe fn write(&self, address: u64, src: &[u8], stream: Object) -> Result<()> {
        let (mut memory_type, host) = (0, src.as_ptr().cast());
        call!(cuMemcpyHtoDAsync_v2(address, host, src.len(), stream.cast()))?;
        // The driver stages ordinary memory before it returns, but reads pinned memory later, so that is waited for.
        call!(cuPointerGetAttributes(
            1,
            &mut { CU_POINTER_ATTRIBUTE_MEMORY_TYPE },
            &mut (&raw mut memory_type).cast(),
            host as u64
        ))?;
        if memory_type == 0u32 { Ok(()) } else { self.synchronize(stream) }
    }

    unsafe fn read(&self, address: u64, dst: &mut [u8], stream: Object) -> Result<()> {
        if !dst.is_empty() {
            call!(cuMemcpyDtoHAsync_v2(dst.as_mut_ptr().cast(), address, dst.len(), stream.cast()))?;
        }
        self.synchronize(stream)
    }

    unsafe fn alloc_mapped(&self, bytes: usize) -> Result<*mut c_void> {
        let mut memory = ptr::null_mut();
        call!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        Ok(memory)
    }

    unsafe fn mapped_address(&self, memory: *mut c_void) -> Result<u64> {
        let mut address = 0;
        call!(cuMemHostGetDevicePointer_v2(&mut address, memory, 0))?;
        Ok(address)
    }

    unsafe fn free_mapped(&self, memory: *mut c_void) -> Result<()> {
        call!(cuMemFreeHost(memory))
    }

    fn has_graphs(&self) -> bool {
        true
    }

    unsafe fn begin_capture(&self, stream: Object) -> Result<()> {
        call!(cuStreamBeginCapture_v2(stream.cast(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    }

    unsafe fn end_capture(&self, stream: Object, graph: &mut Object) -> Result<()> {
        call!(cuStreamEndCapture(stream.cast(), ptr::from_mut(graph).cast()))
    }

    unsafe fn instantiate(&self, graph: Object) -> Result<Object> {
        let mut executable = ptr::null_mut();
        call!(cuGraphInstantiateWithFlags(&mut executable, graph.cast(), 0))?;
        Ok(executable.cast())
    }

    unsafe fn destroy_graph(&self, graph: Object) -> Result<()> {
        call!(cuGraphDestroy(graph.cast()))
    }

    unsafe fn replay(&self, executable: Object, stream: Object) -> Result<()> {
        call!(cuGraphLaunch(executable.cast(), stream.cast()))
    }

    unsafe fn destroy_executable(&self, executable: Object) -> Result<()> {
        call!(cuGraphExecDestroy(executable.cast()))
    }

    unsafe fn create_event(&self) -> Result<Object> {
        let mut event = ptr::null_mut();
        call!(cuEventCreate(&mut event, 0))?;
        Ok(event.cast())
    }

    unsafe fn record(&self, event: Object, stream: Object) -> Result<()> {
        call!(cuEventRecord(event.cast(), stream.cast()))
    }

    unsafe fn milliseconds_between(&self, start: Object, end: Object) -> Result<f32> {
        // cudarc declares this function for some CUDA versions only, but every driver has it.
        const NAME: &str = "cuEventElapsedTime";
        type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

        let mut milliseconds = 0.0;
        call!(cuEventSynchronize(end.cast()))?;
        let library = driver::library().expect("a device is open");
        let elapsed = library.symbol::<ElapsedTime>(NAME).map_err(|reason| Error::driver(NAME, reason))?;
        driver::check(NAME, elapsed(&mut milliseconds, start.cast(), end.cast()))?;
        Ok(milliseconds)
    }

    unsafe fn destroy_event(&self, event: Object) -> Result<()> {
        call!(cuEventDestroy_v2(event.cast()))
    }

    unsafe fn load_module(&self, code: Vec<u8>) -> Result<Option<Object>> {
        let mut module = ptr::null_mut();
        match api::cuModuleLoadData(&mut module, code.as_ptr().cast()) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => driver::check("cuModuleLoadData", status).map(|()| Some(module.cast())),
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on the same thread.
            unsafe { api::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}
