//! The driver's calls, on one device.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUresult};
use kernary_core::backend::{DeviceInfo, Library};
use kernary_core::{Error, Result};
use kernary_simt::device::{self, Handle, Object, Pool, Runtime, Version};

use crate::driver::{self, api, call};
use crate::green;

pub(crate) type Context = device::Context<Cuda>;

pub(crate) struct Cuda {
    pub driver_version: Version,
    /// Under MIG and MPS, only the process's share.
    pub multiprocessors: usize,
    has_pool: bool,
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
        let mut cuda = Self {
            driver_version: driver.version,
            multiprocessors: 0,
            has_pool: false,
            device: 0,
            context: Handle(ptr::null_mut()),
        };
        // SAFETY: every pointer is to a live field.
        unsafe {
            call!(cuDeviceGet(&mut cuda.device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut cuda.context.0, cuda.device))?;
        }
        cuda.multiprocessors = cuda.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        cuda.has_pool = cuda.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        Context::open(name, cuda)
    }

    /// As [`enter`](Runtime::enter), for a launch on `stream`. A default stream is that of the current context, so if
    /// the caller's is a green context of this device, it stays.
    pub fn enter_for(&self, stream: Object) -> Result<Entered> {
        const LAST_DEFAULT_STREAM: usize = 2;
        let (current, mut device) = (current_context()?, 0);
        let may_be_green =
            stream.addr() <= LAST_DEFAULT_STREAM && !current.is_null() && current != self.context.0;
        // SAFETY: a context is current, and the driver writes one device.
        let is_green = may_be_green
            && unsafe {
                call!(cuCtxGetDevice(&mut device))?;
                device == self.device && green::multiprocessors(stream)?.is_some()
            };
        if is_green { Ok(Entered { pushed: false }) } else { self.enter_from(current) }
    }

    fn enter_from(&self, current: CUcontext) -> Result<Entered> {
        let pushed = current != self.context.0;
        if pushed {
            // SAFETY: the context is retained for good.
            unsafe { call!(cuCtxPushCurrent_v2(self.context.0))? };
        }
        Ok(Entered { pushed })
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

    /// # Safety
    /// The stream must be live.
    unsafe fn synchronize(&self, stream: Object) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        unsafe { self.wait(stream) }
    }
}

fn current_context() -> Result<CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuCtxGetCurrent(&mut current))? };
    Ok(current)
}

/// The address that `allocate` writes, or `None` if there is too little memory.
fn allocated(allocate: impl FnOnce(&mut u64) -> CUresult) -> Result<Option<u64>> {
    let mut address = 0;
    match allocate(&mut address) {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
        status => driver::check("cuMemAlloc", status).map(|()| Some(address)),
    }
}

// SAFETY: each method is the driver's function for the job, and its callers vouch for the arguments.
#[allow(unsafe_op_in_unsafe_fn, reason = "the trait's contract is the argument for every call")]
unsafe impl Runtime for Cuda {
    type Entered = Entered;

    const WRITE_WAITS: bool = false;

    fn enter(&self) -> Result<Entered> {
        self.enter_from(current_context()?)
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

    fn memory_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the driver writes one size.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.device))? };
        Ok(bytes)
    }

    fn pool(&self) -> Option<&dyn Pool> {
        self.has_pool.then_some(self)
    }

    unsafe fn alloc(&self, bytes: usize) -> Result<Option<u64>> {
        allocated(|address| api::cuMemAlloc_v2(address, bytes))
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        call!(cuMemFree_v2(address))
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

    /// A graph's kernels would not keep to a green context, and a stream that is being captured takes no graph.
    unsafe fn replays_on(&self, stream: Object) -> Result<bool> {
        let (_entered, mut status) = (self.enter_for(stream)?, CU_STREAM_CAPTURE_STATUS_NONE);
        call!(cuStreamIsCapturing(stream.cast(), &mut status))?;
        Ok(status == CU_STREAM_CAPTURE_STATUS_NONE && green::multiprocessors(stream)?.is_none())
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

    unsafe fn is_reached(&self, event: Object) -> Result<bool> {
        match api::cuEventQuery(event.cast()) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => driver::check("cuEventQuery", status).map(|()| true),
        }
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

// SAFETY: as for the runtime.
#[allow(unsafe_op_in_unsafe_fn, reason = "the trait's contract is the argument for every call")]
unsafe impl Pool for Cuda {
    unsafe fn alloc_on(&self, stream: Object, bytes: usize) -> Result<Option<u64>> {
        allocated(|address| api::cuMemAllocAsync(address, bytes, stream.cast()))
    }

    unsafe fn free_on(&self, stream: Object, address: u64) -> Result<()> {
        call!(cuMemFreeAsync(address, stream.cast()))
    }

    /// Enabling peer access between two contexts does not cover their pools.
    unsafe fn share_with(&self, peer: &DeviceInfo) -> Result<()> {
        let ordinal = peer.name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
        let ordinal = ordinal.expect("the peer is of this backend");
        let (mut peer, mut can_reach, mut pool) = (0, 0, ptr::null_mut());
        call!(cuDeviceGet(&mut peer, ordinal))?;
        call!(cuDeviceCanAccessPeer(&mut can_reach, peer, self.device))?;
        if can_reach == 0 {
            return Ok(());
        }
        // A `CUmemAccessDesc`, whose fields cudarc names differently from one CUDA version to another.
        let access = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int,
            ordinal,
            sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as c_int,
        ];
        const _: () = assert!(size_of::<sys::CUmemAccessDesc>() == size_of::<[c_int; 3]>());
        call!(cuDeviceGetMemPool(&mut pool, self.device))?;
        call!(cuMemPoolSetAccess(pool, access.as_ptr().cast(), 1))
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
