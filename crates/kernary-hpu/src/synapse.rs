//! Synapse's C interface, as `synapse_api.h` of 1.21 declares it. All of this is unchanged since 1.16, and none
//! is deprecated.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::ffi::{CStr, c_char, c_int, c_void};

use kernary_core::backend::{Installations, Library};
use kernary_core::{Error, Result, c_functions};
use once_cell::sync::Lazy;

use crate::graph::wire::DIMS;

const OLDEST: (u32, u32) = (1, 16);
const NEWEST_KNOWN: (u32, u32) = (1, 21);
const ADVICE: &str =
    "Install Intel's Gaudi software, 1.16 or later, or name its folder in KERNARY_LIBRARY_PATH";
const INSTALLATIONS: Installations =
    Installations { variables: &[], roots: &["usr"], folders: &["lib/habanalabs"] };

pub(crate) type Status = c_int;
/// A graph, section, tensor, recipe, stream or event.
pub(crate) type Handle = *mut c_void;

pub(crate) const SUCCESS: Status = 0;
pub(crate) const BUSY: Status = 22;
/// `synOutOfDeviceMemory` and `synFailedToAllocateDeviceMemory`.
pub(crate) const OUT_OF_DEVICE_MEMORY: [Status; 2] = [4, 14];
pub(crate) const DATA_TENSOR: c_int = 0;
pub(crate) const GEOMETRY_SIZES: c_int = 1;

/// `synDmaDir`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToDevice = 0,
    ToHost = 1,
    WithinDevice = 2,
}

/// `synTensorGeometry`.
#[repr(C)]
pub(crate) struct Geometry {
    pub sizes: [u64; DIMS],
    pub rank: u32,
}

/// `synLaunchTensorInfo`.
#[repr(C)]
pub(crate) struct LaunchTensor {
    pub name: *const c_char,
    pub address: u64,
    pub kind: c_int,
    /// For dynamic shapes.
    pub sizes: [u64; DIMS],
    pub id: u64,
}

/// `synDeviceAttribute`.
#[repr(C)]
pub(crate) enum Attribute {
    DramSize = 3,
    DeviceType = 7,
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Geometry>() == 208 && offset_of!(Geometry, rank) == 200);
    assert!(size_of::<LaunchTensor>() == 232 && offset_of!(LaunchTensor, id) == 224);
};

c_functions!(pub(crate) Api {
    fn synDriverGetVersion(*mut c_char, c_int) -> Status;
    fn synInitialize() -> Status;
    fn synStatusGetBriefDescription(Status, *mut c_char, usize) -> Status;

    fn synDeviceGetCount(*mut u32) -> Status;
    fn synDeviceGetModuleIDs(*mut u32, *mut u32) -> Status;
    fn synDeviceAcquireByModuleId(*mut u32, u32) -> Status;
    fn synDeviceGetAttribute(*mut u64, *const Attribute, u32, u32) -> Status;
    fn synDeviceRelease(u32) -> Status;

    fn synDeviceMalloc(u32, u64, u64, u32, *mut u64) -> Status;
    fn synDeviceFree(u32, u64, u32) -> Status;
    fn synHostMalloc(u32, u64, u32, *mut *mut c_void) -> Status;
    fn synHostFree(u32, *const c_void, u32) -> Status;

    fn synStreamCreateGeneric(*mut Handle, u32, u32) -> Status;
    fn synStreamSynchronize(Handle) -> Status;
    fn synStreamDestroy(Handle) -> Status;
    fn synEventCreate(*mut Handle, u32, u32) -> Status;
    fn synEventRecord(Handle, Handle) -> Status;
    fn synEventQuery(Handle) -> Status;
    fn synEventDestroy(Handle) -> Status;
    fn synMemCopyAsync(Handle, u64, u64, u64, Direction) -> Status;
    fn synMemsetD8Async(u64, u8, usize, Handle) -> Status;
    fn synMemsetD32Async(u64, u32, usize, Handle) -> Status;

    fn synGraphCreate(*mut Handle, c_int) -> Status;
    fn synGraphCompile(*mut Handle, Handle, *const c_char, *const c_char) -> Status;
    fn synGraphDestroy(Handle) -> Status;
    fn synSectionCreate(*mut Handle, u64, Handle) -> Status;
    fn synSectionSetPersistent(Handle, bool) -> Status;
    fn synSectionDestroy(Handle) -> Status;
    fn synTensorHandleCreate(*mut Handle, Handle, c_int, *const c_char) -> Status;
    fn synTensorSetGeometry(Handle, *const Geometry, c_int) -> Status;
    fn synTensorSetDeviceDataType(Handle, c_int) -> Status;
    fn synTensorAssignToSection(Handle, Handle, u64) -> Status;
    fn synNodeCreate(
        Handle, *const Handle, *const Handle, u32, u32, *const c_void, u32, *const c_char, *const c_char,
        *mut *const c_char, *mut *const c_char,
    ) -> Status;

    fn synWorkspaceGetSize(*mut u64, Handle) -> Status;
    fn synTensorRetrieveIds(Handle, *mut *const c_char, *mut u64, u32) -> Status;
    fn synRecipeSerialize(Handle, *const c_char) -> Status;
    fn synRecipeDeSerialize(*mut Handle, *const c_char) -> Status;
    fn synRecipeDestroy(Handle) -> Status;
    fn synLaunchWithExternalEvents(Handle, *const LaunchTensor, u32, u64, Handle, *mut Handle, u32, u32) -> Status;
});

/// Calls a function of Synapse and turns its status into a `Result`. It must stand in an `unsafe` block.
macro_rules! call {
    ($synapse:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $synapse.check(stringify!($name), ($synapse.api.$name)($($argument),*))
    };
}
pub(crate) use call;

/// Calls a function whose first argument receives a handle, and gives that an [`Owner`], which calls `$destroy`.
/// It must stand in an `unsafe` block.
macro_rules! create {
    ($synapse:expr, $name:ident($($argument:expr),* $(,)?), $destroy:ident) => {{
        let mut handle = std::ptr::null_mut();
        $crate::synapse::call!($synapse, $name(&mut handle, $($argument),*))
            .map(|()| $crate::synapse::Owner::new($synapse, handle, stringify!($destroy), $synapse.api.$destroy))
    }};
}
pub(crate) use create;

/// The library, initialized. It stays so, since one `synDestroy` would end it for every user in the process.
pub(crate) struct Synapse {
    pub api: Api,
    pub library: Library,
    pub version: String,
    /// `GC_KERNEL_PATH`: the libraries of kernels that the compiler reads.
    pub kernel_path: String,
    /// From 1.21 on.
    last_error_message: Option<unsafe extern "C" fn() -> *const c_char>,
}

pub(crate) fn get() -> Result<&'static Synapse> {
    static SYNAPSE: Lazy<Result<Synapse, String>> = Lazy::new(load);
    SYNAPSE.as_ref().map_err(|reason| Error::unavailable("hpu", reason))
}

fn load() -> Result<Synapse, String> {
    // SAFETY: Synapse's initializers have no preconditions.
    let synapse = unsafe { INSTALLATIONS.load(&["libSynapse.so", "libSynapse.so.1"], None, Synapse::accept) }
        .map_err(|problem| format!("{problem}. {ADVICE}"))?;
    // Synapse would only log this, and then reject every graph.
    if synapse.kernel_path.is_empty() {
        return Err("GC_KERNEL_PATH is unset, but must name Synapse's kernels, usually \
                    /usr/lib/habanalabs/libtpc_kernels.so"
            .into());
    }
    // SAFETY: it takes nothing.
    unsafe { call!(synapse, synInitialize()) }.map_err(|error| error.to_string())?;
    Ok(synapse)
}

/// What a function wrote to a buffer, up to the first NUL.
pub(crate) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

impl Synapse {
    fn accept(library: Library) -> Result<Self, String> {
        let mut synapse = Self {
            api: Api::load(&library)?,
            // SAFETY: this is the header's declaration.
            last_error_message: unsafe { library.symbol("synGetLastErrorMessage") }.ok(),
            kernel_path: std::env::var("GC_KERNEL_PATH").unwrap_or_default(),
            version: String::new(),
            library,
        };
        let mut buffer = [0; 256];
        // SAFETY: it writes no more than the length, and needs no initialization.
        unsafe { call!(synapse, synDriverGetVersion(buffer.as_mut_ptr().cast(), buffer.len() as c_int)) }
            .map_err(|error| format!("gives no version: {error}"))?;
        synapse.version = text(&buffer);
        let (version, mut numbers) =
            (&synapse.version, synapse.version.split('.').map_while(|n| n.parse().ok()));
        match numbers.next().zip(numbers.next()) {
            None => return Err(format!("reports the version {version:?}, which cannot be read")),
            Some(release) if release < OLDEST => {
                return Err(format!("is version {version}, which is too old"));
            }
            Some(release) if release > NEWEST_KNOWN => {
                log::warn!("Synapse {version} is newer than the headers that kernary was written against")
            }
            Some(_) => {}
        }
        Ok(synapse)
    }

    /// `status` must be that of this thread's last call, whose message is still there.
    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut brief = [0; 256];
        // SAFETY: the message is null or a string, and is copied before the next call ends its life. The
        // description is no longer than the buffer.
        let detail = unsafe {
            let message = self.last_error_message.map(|last| last()).filter(|message| !message.is_null());
            let detail = message.map(|message| CStr::from_ptr(message).to_string_lossy().into_owned());
            (self.api.synStatusGetBriefDescription)(status, brief.as_mut_ptr().cast(), brief.len());
            detail
                .filter(|detail| !detail.is_empty())
                .map_or_else(String::new, |detail| format!(": {detail}"))
        };
        Err(Error::driver(call, format!("{} (Synapse status {status}){detail}", text(&brief))))
    }
}

/// Logs a failure where it cannot be returned.
pub(crate) fn clean_up(outcome: Result<()>) {
    if let Err(error) = outcome {
        log::warn!("hpu: {error}");
    }
}

/// A handle that is destroyed with this. Whoever holds it first waits for any work that uses it.
pub(crate) struct Owner {
    synapse: &'static Synapse,
    handle: Handle,
    destroy: (&'static str, unsafe extern "C" fn(Handle) -> Status),
}

// SAFETY: Synapse's handles belong to no thread, and it locks what a stream, event or recipe shares. A graph stays
// on the thread that builds it.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

impl Owner {
    /// # Safety
    /// `destroy` must be the function that ends `handle`, which nothing else owns.
    pub unsafe fn new(
        synapse: &'static Synapse,
        handle: Handle,
        name: &'static str,
        destroy: unsafe extern "C" fn(Handle) -> Status,
    ) -> Self {
        Self { synapse, handle, destroy: (name, destroy) }
    }

    pub fn get(&self) -> Handle {
        self.handle
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this.
        clean_up(self.synapse.check(self.destroy.0, unsafe { self.destroy.1(self.handle) }));
    }
}
