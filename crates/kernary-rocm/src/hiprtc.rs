//! The run-time compiler.
#![allow(unsafe_code, reason = "hipRTC's C interface")]

use std::ffi::{CStr, c_char, c_int};
use std::{fmt, ptr};

use kernary_core::backend::{DiskCache, Library};
use kernary_core::{Error, Result, c_functions};
use kernary_simt::device::{Object, Rtc, Texts, Version};
use once_cell::sync::Lazy;

use crate::architecture::without_features;
use crate::hip::{self, ADVICE, Hip};
use crate::library::load_beside;

/// What every kernel is compiled with, besides its architecture and the policy's flags.
#[doc(hidden)]
pub const COMPILE_OPTIONS: [&str; 2] = ["-O3", "-std=c++17"];

c_functions!(pub(crate) Api {
    fn hiprtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn hiprtcGetErrorString(c_int) -> *const c_char;
    fn hiprtcCreateProgram(*mut Object, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
    fn hiprtcDestroyProgram(*mut Object) -> c_int;
    fn hiprtcCompileProgram(Object, c_int, Texts) -> c_int;
    fn hiprtcGetProgramLogSize(Object, *mut usize) -> c_int;
    fn hiprtcGetProgramLog(Object, *mut c_char) -> c_int;
    fn hiprtcGetCodeSize(Object, *mut usize) -> c_int;
    fn hiprtcGetCode(Object, *mut c_char) -> c_int;
});

// hipRTC compiles through comgr, and only that can say which architectures it knows.
c_functions!(pub(crate) Comgr {
    fn amd_comgr_get_version(*mut usize, *mut usize) -> ();
    fn amd_comgr_get_isa_count(*mut usize) -> c_int;
    fn amd_comgr_get_isa_name(usize, *mut *const c_char) -> c_int;
});

impl Comgr {
    fn beside(hip: &Hip, hiprtc: &Library) -> Result<Self, String> {
        let major = if hip.version >= Version(6, 4) { 3 } else { 2 };
        Self::load(hiprtc)
            .or_else(|_| load_beside(&hip.library, "amd_comgr", &[major], |library| Self::load(&library)))
    }

    fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: comgr writes two sizes.
        unsafe { (self.amd_comgr_get_version)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }

    fn architectures(&self) -> Vec<String> {
        let mut count = 0;
        // SAFETY: comgr writes one size, or nothing.
        unsafe { (self.amd_comgr_get_isa_count)(&mut count) };
        let architecture = |index| {
            let mut name = ptr::null();
            // SAFETY: comgr writes the address of a static string, such as `amdgcn-amd-amdhsa--gfx942`, or nothing.
            let name = unsafe {
                (self.amd_comgr_get_isa_name)(index, &mut name);
                (!name.is_null()).then(|| CStr::from_ptr(name))?
            };
            Some(without_features(name.to_str().ok()?.split_once("--")?.1).to_owned())
        };
        (0..count).filter_map(architecture).collect()
    }
}

pub(crate) struct Hiprtc {
    rtc: Rtc,
    hip: &'static Hip,
    library: Library,
    /// All that tells this compiler from another. hipRTC's own version is the same in many releases.
    identity: String,
    architectures: Vec<String>,
    cache: DiskCache,
}

pub(crate) fn get() -> Result<&'static Hiprtc> {
    static HIPRTC: Lazy<Result<Hiprtc>> = Lazy::new(|| Hiprtc::load(hip::get()?));
    HIPRTC.as_ref().map_err(Error::clone)
}

impl Hiprtc {
    fn load(hip: &'static Hip) -> Result<Self> {
        let unavailable = |reason| Error::unavailable("hipRTC", format!("{reason}. {ADVICE}"));
        let accept = |library| Api::load(&library).map(|api| (api, library));
        let (api, library) = match load_beside(&hip.library, "hiprtc", &[hip.version.0], accept) {
            // It began as part of the runtime's library, which kept it until ROCm 7.
            Err(reason) if hip.version.0 < 7 => {
                accept(hip.library.clone()).map_err(|_| unavailable(reason))?
            }
            found => found.map_err(unavailable)?,
        };
        let comgr = Comgr::beside(hip, &library).map_err(unavailable)?;
        let architectures = comgr.architectures();
        let mut own = Version(0, 0);
        // SAFETY: hipRTC writes two integers.
        unsafe { (api.hiprtcVersion)(&mut own.0, &mut own.1) };
        let rtc = Rtc {
            name: "hipRTC",
            error_string: api.hiprtcGetErrorString,
            create: api.hiprtcCreateProgram,
            compile: api.hiprtcCompileProgram,
            destroy: api.hiprtcDestroyProgram,
            log: (api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog),
            code: (api.hiprtcGetCodeSize, api.hiprtcGetCode),
        };
        let mut identity = format!("{}.{} {own} {}", hip.version, hip.build, library.is_stand_in());
        // comgr holds the compiler, and can be updated alone. A stand-in's build number covers its own.
        if !library.is_stand_in() {
            identity += &format!(" comgr {}", comgr.version());
        }
        Ok(Self { rtc, hip, library, identity, architectures, cache: DiskCache::for_backend("rocm") })
    }

    /// Fails unless kernels can be compiled for `target_id`. hipRTC itself would crash.
    pub fn require_support(&self, target_id: &str) -> Result<()> {
        let name = without_features(target_id);
        if self.architectures.iter().any(|known| known == name) {
            return Ok(());
        }
        let reason = format!("{self} does not know {name}. Install a ROCm release that supports it");
        Err(Error::unavailable("hipRTC", reason))
    }

    /// The code object for `text`, from the disk cache if it is there.
    pub fn compile(&self, name: &str, text: &str, target_id: &str, flags: &[String]) -> Result<Vec<u8>> {
        self.require_support(target_id)?;
        let architecture = format!("--offload-arch={target_id}");
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        let options = [&[&*architecture][..], &COMPILE_OPTIONS, &flags].concat();
        // SAFETY: the functions are hipRTC's, it knows the architecture, and the policy vouches for the flags.
        let compile = || unsafe { self.rtc.run(name, text, &options) };
        // Each flag is also a part of its own, since the line does not show where one ends.
        let line = options.join(" ");
        self.cache.get_or_compile(&[&[text, &line, &self.identity][..], &flags].concat(), compile)
    }
}

impl fmt::Display for Hiprtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.hip.version, self.library.path().display())
    }
}
