//! Loading the HIP runtime, and calling it.
#![allow(unsafe_code, reason = "HIP's C interface")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{fmt, fs};

use kernary_core::backend::Library;
use kernary_core::{Error, Result, c_functions};
use kernary_simt::device::{Object, Version};
use once_cell::sync::Lazy;

use crate::TARGETS;
use crate::library::{self, c_constants};

/// The ROCm releases whose libraries are used, newest first.
const MAJORS: [i32; 3] = [7, 6, 5];
const OLDEST: Version = Version(5, 2);
pub(crate) const ADVICE: &str =
    "Install ROCm 5.2 to 7.x; if it is in an unusual folder, name that in KERNARY_LIBRARY_PATH";

pub(crate) type Address = *mut c_void;

c_functions!(pub(crate) Api {
    fn hipInit(c_uint) -> c_int;
    fn hipRuntimeGetVersion(*mut c_int) -> c_int;
    fn hipGetErrorString(c_int) -> *const c_char;
    fn hipGetLastError() -> c_int;
    fn hipGetDeviceCount(*mut c_int) -> c_int;
    fn hipGetDevice(*mut c_int) -> c_int;
    fn hipSetDevice(c_int) -> c_int;
    fn hipDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
    fn hipDeviceTotalMem(*mut usize, c_int) -> c_int;
    fn hipDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
    fn hipStreamCreateWithFlags(*mut Object, c_uint) -> c_int;
    fn hipStreamSynchronize(Object) -> c_int;
    fn hipStreamDestroy(Object) -> c_int;
    fn hipMalloc(*mut Address, usize) -> c_int;
    fn hipFree(Address) -> c_int;
    fn hipMemsetD8Async(Address, u8, usize, Object) -> c_int;
    fn hipMemcpyHtoDAsync(Address, Address, usize, Object) -> c_int;
    fn hipMemcpyDtoHAsync(Address, Address, usize, Object) -> c_int;
    fn hipHostMalloc(*mut Address, usize, c_uint) -> c_int;
    fn hipHostGetDevicePointer(*mut Address, Address, c_uint) -> c_int;
    fn hipHostFree(Address) -> c_int;
    fn hipStreamBeginCapture(Object, c_int) -> c_int;
    fn hipStreamEndCapture(Object, *mut Object) -> c_int;
    fn hipGraphInstantiate(*mut Object, Object, *mut Object, *mut c_char, usize) -> c_int;
    fn hipGraphDestroy(Object) -> c_int;
    fn hipGraphLaunch(Object, Object) -> c_int;
    fn hipGraphExecDestroy(Object) -> c_int;
    fn hipEventCreate(*mut Object) -> c_int;
    fn hipEventRecord(Object, Object) -> c_int;
    fn hipEventQuery(Object) -> c_int;
    fn hipEventSynchronize(Object) -> c_int;
    fn hipEventElapsedTime(*mut f32, Object, Object) -> c_int;
    fn hipEventDestroy(Object) -> c_int;
    fn hipModuleLoadData(*mut Object, Address) -> c_int;
    fn hipModuleGetFunction(*mut Object, Object, *const c_char) -> c_int;
    fn hipModuleLaunchKernel(
        Object, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Object, *mut Address, *mut Address,
    ) -> c_int;
});

c_constants! {
    hipSuccess: c_int = 0;
    hipErrorOutOfMemory: c_int = 2;
    hipErrorNoDevice: c_int = 100;
    hipErrorNotReady: c_int = 600;
    hipDeviceAttributeMultiprocessorCount: c_int = 63;
    hipDeviceAttributeMaxSharedMemoryPerBlock: c_int = 74;
    hipDeviceAttributeWarpSize: c_int = 87;
    hipStreamNonBlocking: c_uint = 1;
    hipStreamCaptureModeThreadLocal: c_int = 1;
    hipHostMallocMapped: c_uint = 2;
    hipHostMallocCoherent: c_uint = 0x4000_0000;
    HIP_LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
    HIP_LAUNCH_PARAM_BUFFER_SIZE: usize = 2;
    HIP_LAUNCH_PARAM_END: usize = 3;
}

/// The functions that fill a `hipDeviceProp_t`, best first, each with the offset of `gcnArchName` in its layout.
pub(crate) const PROPERTIES: [(&str, usize); 2] =
    [("hipGetDevicePropertiesR0600", 1160), ("hipGetDeviceProperties", 396)];
/// More than either layout takes.
pub(crate) const PROPERTIES_BYTES: usize = 4096;

type GetProperties = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

/// Calls a function of `hip` and turns its status into a `Result`. It must stand in an `unsafe` block.
macro_rules! call {
    ($hip:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $hip.check(stringify!($name), ($hip.api.$name)($($argument),*))
    };
}
pub(crate) use call;

/// The runtime's library, which may have no device.
pub(crate) struct Hip {
    pub api: Api,
    pub library: Library,
    pub version: Version,
    /// The version's third part, which tells builds apart.
    pub build: i32,
    properties: (GetProperties, usize),
}

pub(crate) fn get() -> Result<&'static Hip> {
    static HIP: Lazy<Result<Hip, String>> = Lazy::new(|| library::load_runtime(&MAJORS, Hip::new));
    HIP.as_ref().map_err(|reason| Error::unavailable("rocm", format!("{reason}. {ADVICE}")))
}

impl Hip {
    fn new(library: Library) -> Result<Self, String> {
        let mut number = 0;
        // SAFETY: the signature is that of the header, and the function writes one integer.
        let status = unsafe {
            library.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>("hipRuntimeGetVersion")?(&mut number)
        };
        let version = Version(number / 10_000_000, number / 100_000 % 100);
        match status {
            0 if version < OLDEST => return Err(format!("is HIP {version}, which is too old")),
            // A later major version may change what the constants mean.
            0 if version.0 > MAJORS[0] => return Err(format!("is HIP {version}, which is too new")),
            0 => {}
            // Early releases need a device even for this.
            _ if status == hipErrorNoDevice => return Err("finds no device".into()),
            _ => return Err(format!("does not start (HIP error {status})")),
        }
        // SAFETY: both functions have this signature.
        let with_offset =
            |&(name, offset)| unsafe { library.symbol(name) }.map(|function| (function, offset));
        let properties = with_offset(&PROPERTIES[0]).or_else(|_| with_offset(&PROPERTIES[1]))?;
        Ok(Self { api: Api::load(&library)?, library, version, build: number % 100_000, properties })
    }

    pub fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: HIP returns null or a static string.
        let text = unsafe {
            // The thread would keep the error, and the next library to look would take it for its own.
            (self.api.hipGetLastError)();
            let text = (self.api.hipGetErrorString)(status);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let message = format!("{} (HIP error {status})", text.to_string_lossy());
        Err(Error::vendor(call, message, status == hipErrorOutOfMemory))
    }

    /// How many devices there are, which is at least one, or why there is none.
    pub fn device_count(&self) -> Result<usize> {
        let (mut count, api) = (0, &self.api);
        // SAFETY: the second function writes one integer.
        let (call, status) = unsafe {
            match (api.hipInit)(0) {
                0 => ("hipGetDeviceCount", (api.hipGetDeviceCount)(&mut count)),
                status => ("hipInit", status),
            }
        };
        let reason = match self.check(call, status) {
            Ok(()) if count > 0 => return Ok(count as usize),
            Err(error) if status != hipErrorNoDevice => error.to_string(),
            _ => format!(
                "HIP {self} finds no device. It needs an AMD GPU, the amdgpu driver, and access to /dev/kfd and \
                 /dev/dri"
            ),
        };
        Err(Error::unavailable("rocm", reason))
    }

    /// A device's architecture with its features, such as `gfx942:sramecc+:xnack-`.
    pub fn target_id(&self, ordinal: c_int) -> Result<String> {
        let ((get_properties, offset), call) = (self.properties, "hipGetDeviceProperties");
        let mut properties = [0u64; PROPERTIES_BYTES / size_of::<u64>()];
        // SAFETY: the buffer is aligned for the structure and larger than it.
        self.check(call, unsafe { get_properties(properties.as_mut_ptr().cast(), ordinal) })?;
        let name = CStr::from_bytes_until_nul(&bytemuck::bytes_of(&properties)[offset..]).unwrap_or_default();
        match name.to_str() {
            Ok(name) if name.starts_with("gfx") => Ok(name.into()),
            _ => Err(Error::driver(call, format!("the architecture is {name:?}, but must start with gfx"))),
        }
    }
}

impl fmt::Display for Hip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{} ({})", self.version, self.build, self.library.path().display())
    }
}

pub(crate) fn hardware_present() -> bool {
    let hides_all = |name| std::env::var_os(name).is_some_and(|list| list.is_empty() || list == "-1");
    if ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().any(hides_all) {
        return false;
    }
    let mut nodes = fs::read_dir("/sys/class/kfd/kfd/topology/nodes").into_iter().flatten().flatten();
    nodes.any(|node| is_listed(&fs::read_to_string(node.path().join("properties")).unwrap_or_default()))
        || get().is_ok_and(|hip| !hip.library.is_stand_in() && hip.device_count().is_ok())
}

/// Whether the kernel driver's `properties` describe one of [`TARGETS`]. A laptop's graphics is no reason to ask for ROCm.
fn is_listed(properties: &str) -> bool {
    let number =
        properties.lines().find_map(|line| line.strip_prefix("gfx_target_version ")?.parse::<u32>().ok());
    number.is_some_and(|n| TARGETS.contains(&&*format!("gfx{}{:x}{:x}", n / 10_000, n / 100 % 100, n % 100)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_architecture_counts_as_hardware_that_needs_rocm() {
        let listed =
            |number| is_listed(&format!("simd_count 4\ngfx_target_version {number}\nvendor_id 4098\n"));
        assert_eq!([90010, 90402, 90500, 110000, 120001].map(listed), [true; 5]);
        assert_eq!([0, 90012, 110003].map(listed), [false; 3]);
    }
}
