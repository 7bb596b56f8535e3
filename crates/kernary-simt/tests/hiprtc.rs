//! The portable kernels must compile for AMD at wave width 64. This compiles them; it runs nothing.
#![allow(unsafe_code, reason = "hipRTC's C interface")]

use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use kernary_conformance::Tier;
use kernary_core::backend::Stream;
use kernary_core::{Error, Refusal, Result, Target};
use kernary_simt::{Arch, Driver, Function, Gpu, Launch};
use libloading::Library;

type Program = *mut c_void;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, usize, usize) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int;
type LogSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Log = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

const OPTIONS: [&CStr; 3] = [c"--offload-arch=gfx942", c"-O1", c"-std=c++17"];

struct Hiprtc {
    library: Library,
    seen: Mutex<HashSet<String>>,
}

impl Hiprtc {
    fn compile(&self, name: &str, text: &str) -> Result<()> {
        let (c_name, text) = (CString::new(name).unwrap(), CString::new(text).unwrap());
        let (mut program, mut size, options) = (ptr::null_mut(), 0, OPTIONS.map(CStr::as_ptr));
        // SAFETY: the signatures are those of hiprtc.h, and the log has the size that hipRTC gives.
        unsafe {
            let create = self.library.get::<Create>("hiprtcCreateProgram").unwrap();
            assert_eq!(create(&mut program, text.as_ptr(), c_name.as_ptr(), 0, 0, 0), 0);
            let compile = self.library.get::<Compile>("hiprtcCompileProgram").unwrap();
            let status = compile(program, options.len() as c_int, options.as_ptr());
            self.library.get::<LogSize>("hiprtcGetProgramLogSize").unwrap()(program, &mut size);
            let mut log = vec![0; size + 1];
            self.library.get::<Log>("hiprtcGetProgramLog").unwrap()(program, log.as_mut_ptr());
            self.library.get::<Destroy>("hiprtcDestroyProgram").unwrap()(&mut program);
            if status == 0 { Ok(()) } else { Err(Error::compile(name, String::from_utf8_lossy(&log))) }
        }
    }
}

struct NotLoaded;

impl Function for NotLoaded {
    unsafe fn launch(&self, _: Stream, _: &[u8]) -> Result<()> {
        unreachable!("a target has no device")
    }
}

impl Driver for Hiprtc {
    fn refusal(&self) -> Option<Refusal> {
        None
    }

    fn load(&self, name: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>> {
        assert!(launch.threads <= 1024 && launch.cluster == 1, "{launch:?} is beyond AMD's limits");
        if self.seen.lock().unwrap().insert(text.into()) {
            self.compile(name, text)?;
        }
        Ok(Box::new(NotLoaded))
    }

    fn fault_address(&self) -> u64 {
        0
    }
}

#[test]
#[ignore = "needs libhiprtc.so.6 in a folder of KERNARY_LIBRARY_PATH"]
fn hiprtc_compiles_the_quick_tier_at_wave_64() {
    let mut paths = kernary_core::env::library_path().into_iter().map(|folder| folder.join("libhiprtc.so.6"));
    // SAFETY: AMD's library has no preconditions for loading.
    let library = unsafe { Library::new(paths.find(|path| path.is_file()).expect("no libhiprtc.so.6")) };
    let arch = Arch {
        name: "gfx942".into(),
        wave: 64,
        multiprocessors: 304,
        shared_bytes: 64 << 10,
        cluster_blocks: 1,
        parameter_bytes: 4096,
        grid_threads: u32::MAX.into(),
    };
    let driver = Arc::new(Hiprtc { library: library.unwrap(), seen: Mutex::default() });
    let target = Target::new("gfx942", kernary_simt::kernels(&Gpu { arch: Arc::new(arch), driver }));
    let report = kernary_conformance::compile(&target, Tier::Quick, "", |_| {}).unwrap();
    assert!(report.is_success(), "{report}");
}
