//! Loading the CUDA driver, and calling it.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::CStr;
use std::iter::once;
use std::path::{Path, PathBuf};

use cudarc::driver::sys::{self, CUresult};
use kernary_core::backend::Library;
use kernary_core::{Error, Result};
use kernary_simt::device::Version;
use once_cell::sync::Lazy;

const OLDEST: Version = Version(12, 0);
const ADVICE: &str = "Install NVIDIA's driver, release 525 (CUDA 12.0) or later";
const FILE_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// Where containers and WSL put the driver, in case the system's loader has not been told.
const FOLDERS: [&str; 3] = ["/usr/local/nvidia/lib64", "/usr/lib/wsl/lib", "/run/opengl-driver/lib"];

/// Declares the driver functions that this crate may call. cudarc panics on a missing one, so they are all
/// looked for first, and [`call!`] takes no other.
macro_rules! used_functions {
    ($($name:ident)*) => {
        pub(crate) mod api {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }
        const USED_FUNCTIONS: &[&str] = &["cuEventElapsedTime", $(stringify!($name)),*];
    };
}

used_functions! {
    cuInit cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDeviceCanAccessPeer cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxGetDevice cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamBeginCapture_v2 cuStreamEndCapture cuStreamIsCapturing
    cuMemAlloc_v2 cuMemFree_v2 cuMemAllocAsync cuMemFreeAsync cuMemsetD8Async cuMemsetD32Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
    cuDeviceGetMemPool cuMemPoolSetAccess cuMemHostAlloc cuMemHostGetDevicePointer_v2 cuMemFreeHost cuPointerGetAttributes
    cuModuleLoadData cuModuleGetFunction cuFuncGetAttribute cuFuncSetAttribute cuLaunchKernelEx cuTensorMapEncodeTiled
    cuOccupancyMaxActiveClusters cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy
    cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2
}

/// Calls a driver function and turns its status into a `Result`. It must stand in an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($name), $crate::driver::api::$name($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves null or the address of a static string.
    let text = unsafe {
        api::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let message = format!("{} (CUDA error {})", text.to_string_lossy(), status as u32);
    Err(Error::vendor(call, message, status == CUresult::CUDA_ERROR_OUT_OF_MEMORY))
}

/// An initialized driver with at least one device.
pub(crate) struct Driver {
    pub version: Version,
    pub device_count: usize,
}

pub(crate) fn get() -> Result<&'static Driver> {
    static DRIVER: Lazy<Result<Driver, String>> = Lazy::new(load);
    DRIVER.as_ref().map_err(|reason| Error::unavailable("cuda", reason))
}

/// The driver's library. cudarc has no handle to it where another dependency, such as candle, has it linked.
pub(crate) fn library() -> Option<&'static Library> {
    static LIBRARY: Lazy<Option<Library>> = Lazy::new(|| {
        // cudarc tries bare names only, but they match a library that is loaded already.
        let folders = Library::preferred_folders().into_iter().chain(FOLDERS.map(Into::into));
        let mut paths = once(FILE_NAME.into()).chain(folders.map(|folder| folder.join(FILE_NAME)));
        // SAFETY: this is NVIDIA's library, whose initializers have no preconditions.
        paths.find_map(|path: PathBuf| unsafe { Library::open(&path) }.ok())
    });
    LIBRARY.as_ref()
}

fn load() -> Result<Driver, String> {
    let library =
        library().ok_or_else(|| format!("the driver's library, {FILE_NAME}, was not found. {ADVICE}"))?;
    // SAFETY: the symbols are only looked up.
    let lacks = |name: &&str| unsafe { library.symbol::<*const ()>(name) }.is_err();
    let mut number = 0;
    if !lacks(&"cuDriverGetVersion") {
        // SAFETY: the function exists and writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut number) };
    }
    let version = Version(number / 1000, number % 1000 / 10);
    if version < OLDEST {
        return Err(format!("the driver is for CUDA {version}, which is too old. {ADVICE}"));
    }
    if let Some(missing) = USED_FUNCTIONS.iter().copied().find(lacks) {
        return Err(format!("the driver lacks {missing}. {ADVICE}"));
    }
    let mut count = 0;
    // SAFETY: the functions exist, and the second writes one integer.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }
        .map_err(|error| error.to_string())?;
    if count == 0 {
        return Err("the driver finds no device".into());
    }
    Ok(Driver { version, device_count: count as usize })
}

pub(crate) fn hardware_present() -> bool {
    let is_hidden =
        std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
    let has_device_file =
        ["/dev/nvidiactl", "/proc/driver/nvidia/version"].iter().any(|path| Path::new(path).exists());
    !is_hidden
        && (get().is_ok() || has_device_file || is_on_the_bus() || (cfg!(windows) && library().is_some()))
}

/// Whether Linux lists a display controller of NVIDIA's, which it does even with no driver.
fn is_on_the_bus() -> bool {
    let mut devices = std::fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    devices.any(|device| {
        let read = |name| std::fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    })
}
