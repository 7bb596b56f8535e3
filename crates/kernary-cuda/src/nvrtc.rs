//! The run-time compiler.
#![allow(unsafe_code, reason = "NVRTC's C interface")]

use std::ffi::{c_char, c_int};
use std::fmt;
use std::path::PathBuf;

use kernary_core::backend::DiskCache;
use kernary_core::{Error, Result, c_functions};
use kernary_simt::device::{Getter, Object, Rtc, Texts, Version};
use once_cell::sync::Lazy;

use crate::architecture::{HOPPER, WITH_SCALED_MMA};
use crate::library::Component;

const COMPONENT: Component = Component {
    stem: "nvrtc",
    windows_suffix: "0_0",
    package: "nvidia-cuda-nvrtc",
    companions: Some(if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" }),
};

c_functions!(Api {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(*mut Object, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
    fn nvrtcDestroyProgram(*mut Object) -> c_int;
    fn nvrtcCompileProgram(Object, c_int, Texts) -> c_int;
    fn nvrtcGetProgramLogSize(Object, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Object, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(Object, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Object, *mut c_char) -> c_int;
    fn nvrtcGetPTXSize(Object, *mut usize) -> c_int;
    fn nvrtcGetPTX(Object, *mut c_char) -> c_int;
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

    /// Whether it makes machine code for `capability`.
    pub fn knows(&self, capability: u32) -> bool {
        matches!(self.output_for(capability), Ok(Output::Cubin(_)))
    }

    /// Fails unless kernels can be compiled for `capability`.
    pub fn require_support(&self, capability: u32) -> Result<()> {
        self.output_for(capability).map(drop)
    }

    /// The code for `text`, from the disk cache if it is there.
    pub fn compile(&self, name: &str, text: &str, capability: u32, flags: &[String]) -> Result<Vec<u8>> {
        let api = &self.api;
        let (architecture, code): (_, Getter) = match self.output_for(capability)? {
            // The suffix adds the instructions that only this chip has, such as wgmma.
            Output::Cubin(_) if capability == HOPPER || WITH_SCALED_MMA.contains(&capability) => {
                (format!("-arch=sm_{capability}a"), (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN))
            }
            Output::Cubin(known) => (format!("-arch=sm_{known}"), (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)),
            Output::Ptx(known) => (format!("-arch=compute_{known}"), (api.nvrtcGetPTXSize, api.nvrtcGetPTX)),
        };
        let rtc = Rtc {
            name: "NVRTC",
            error_string: api.nvrtcGetErrorString,
            create: api.nvrtcCreateProgram,
            compile: api.nvrtcCompileProgram,
            destroy: api.nvrtcDestroyProgram,
            log: (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            code,
        };
        let mut options = vec![&*architecture, "-std=c++17", "-default-device"];
        options.extend(flags.iter().map(String::as_str));
        // SAFETY: the functions are NVRTC's, which checks its options.
        let compile = || unsafe { rtc.run(name, text, &options) };
        let (line, version) = (options.join(" "), self.version.to_string());
        // Each flag is also a part of its own, since the line does not show where one ends.
        let key = [text, &line, &version].into_iter().chain(flags.iter().map(String::as_str));
        self.cache.get_or_compile(&Vec::from_iter(key), compile)
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.version, self.path.display())
    }
}
