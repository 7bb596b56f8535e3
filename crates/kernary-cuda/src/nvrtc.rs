//! The run-time compiler.
#![allow(unsafe_code, reason = "NVRTC's C interface")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::{fmt, ptr};

use kernary_core::backend::DiskCache;
use kernary_core::{Error, Result, c_functions};
use once_cell::sync::Lazy;

use crate::architecture::Version;
use crate::library::Component;

const COMPONENT: Component = Component {
    stem: "nvrtc",
    windows_suffix: "0_0",
    package: "nvidia-cuda-nvrtc",
    companions: Some(if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" }),
};

type Handle = *mut c_void;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

c_functions!(Api {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const c_void, *const c_void) -> c_int;
    fn nvrtcDestroyProgram(*mut Handle) -> c_int;
    fn nvrtcCompileProgram(Handle, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Handle, *mut u8) -> c_int;
    fn nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Handle, *mut u8) -> c_int;
    fn nvrtcGetPTXSize(Handle, *mut usize) -> c_int;
    fn nvrtcGetPTX(Handle, *mut u8) -> c_int;
});

pub(crate) struct Nvrtc {
    api: Api,
    pub version: Version,
    path: PathBuf,
    /// The compute capabilities that it compiles for.
    capabilities: Vec<c_int>,
    cache: DiskCache,
}

pub(crate) fn get() -> Result<&'static Nvrtc> {
    static NVRTC: Lazy<Result<Nvrtc, String>> = Lazy::new(|| {
        COMPONENT.load(|library| {
            let api = Api::load(&library)?;
            let (mut version, mut count) = (Version(0, 0), 0);
            // SAFETY: each pointer is to a live integer, or to as many as NVRTC said that it would write.
            let capabilities = unsafe {
                (api.nvrtcVersion)(&mut version.0, &mut version.1);
                (api.nvrtcGetNumSupportedArchs)(&mut count);
                let mut capabilities = vec![0; count as usize];
                (api.nvrtcGetSupportedArchs)(capabilities.as_mut_ptr());
                capabilities
            };
            Ok(Nvrtc {
                api,
                version,
                path: library.path().into(),
                capabilities,
                cache: DiskCache::for_backend("cuda"),
            })
        })
    });
    NVRTC.as_ref().map_err(|reason| Error::unavailable("NVRTC", reason))
}

/// What to ask the compiler for.
enum Output {
    /// Machine code, which loads on a driver of any minor version.
    Cubin(c_int),
    /// For a card newer than the compiler: PTX, which the driver finishes.
    Ptx(c_int),
}

impl Nvrtc {
    fn output_for(&self, capability: u32) -> Result<Output> {
        let capability = capability as c_int;
        match self.capabilities.iter().copied().filter(|&known| known <= capability).max() {
            Some(known) if known == capability => Ok(Output::Cubin(known)),
            Some(known) => Ok(Output::Ptx(known)),
            None => Err(Error::unavailable(
                "NVRTC",
                format!(
                    "{self} no longer compiles for sm_{capability}. Run `pip install nvidia-cuda-nvrtc-cu12` and \
                     name its folder in KERNARY_LIBRARY_PATH"
                ),
            )),
        }
    }

    /// Fails unless kernels can be compiled for `capability`.
    pub fn require_support(&self, capability: u32) -> Result<()> {
        self.output_for(capability).map(drop)
    }

    /// The code for `text`, from the disk cache if it is there.
    pub fn compile(&self, name: &str, text: &str, capability: u32) -> Result<Vec<u8>> {
        let (architecture, size, bytes): (_, GetSize, GetBytes) = match self.output_for(capability)? {
            Output::Cubin(known) => {
                (format!("-arch=sm_{known}"), self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN)
            }
            Output::Ptx(known) => {
                (format!("-arch=compute_{known}"), self.api.nvrtcGetPTXSize, self.api.nvrtcGetPTX)
            }
        };
        let options = [&*architecture, "-std=c++17", "-default-device"];
        self.cache.get_or_compile(&[text, &options.join(" "), &self.version.to_string()], || {
            log::debug!("compiling {name} with {architecture}");
            let program = Program::new(self, name, text)?;
            match program.compile(&options) {
                Ok(()) => program.read(size, bytes),
                Err(error) => {
                    let log = program.read(self.api.nvrtcGetProgramLogSize, self.api.nvrtcGetProgramLog)?;
                    let log = String::from_utf8_lossy(&log);
                    Err(Error::compile(name, format!("{}{error}", log.trim_end_matches('\0'))))
                }
            }
        })
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for every status.
        let text = unsafe { CStr::from_ptr((self.api.nvrtcGetErrorString)(status)) };
        Err(Error::driver("NVRTC", text.to_string_lossy()))
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.version, self.path.display())
    }
}

struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources and options hold no NUL")
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Nvrtc, name: &str, text: &str) -> Result<Self> {
        let (name, text, mut handle, none) = (c_string(name), c_string(text), ptr::null_mut(), ptr::null());
        // SAFETY: the strings outlive the call, which copies them, and there are no headers.
        nvrtc.check(unsafe {
            (nvrtc.api.nvrtcCreateProgram)(&mut handle, text.as_ptr(), name.as_ptr(), 0, none, none)
        })?;
        Ok(Self { nvrtc, handle })
    }

    fn compile(&self, options: &[&str]) -> Result<()> {
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is live, and so are the options that `pointers` counts.
        let status = unsafe {
            (self.nvrtc.api.nvrtcCompileProgram)(self.handle, pointers.len() as c_int, pointers.as_ptr())
        };
        self.nvrtc.check(status)
    }

    fn read(&self, get_size: GetSize, get_bytes: GetBytes) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live.
        self.nvrtc.check(unsafe { get_size(self.handle, &mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: the buffer has the size that the matching function gave.
        self.nvrtc.check(unsafe { get_bytes(self.handle, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        unsafe { (self.nvrtc.api.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
