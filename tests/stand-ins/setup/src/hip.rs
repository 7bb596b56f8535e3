//! The stand-in for AMD's HIP. Its crate lists the settings, and describes the functions that are wrapped here.
//!
//! Those are for the body of [`StandIn::run`], and panic elsewhere.
#![allow(unsafe_code, reason = "the stand-in's C interface")]

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::sync::LazyLock;

use libloading::Library;

use crate::StandIn;

/// A target of each wave width: 64, then 32. The first is the usual choice.
pub const TARGETS: &[&str] = &["gfx942", "gfx1100"];

const RUNTIME: &str = "libamdhip64.so";

/// Cards of `target`, with or without rocBLAS.
pub fn stand_in(target: &str, rocblas: bool) -> StandIn {
    let mut file_names = vec![RUNTIME, "libhiprtc.so"];
    file_names.extend(rocblas.then_some("librocblas.so"));
    StandIn::new("hip-stand-in", &file_names).with("HIP_STAND_IN_TARGET", target)
}

/// Cards of `target` with RCCL, and without rocBLAS.
pub fn stand_in_with_rccl(target: &str) -> StandIn {
    let mut stand_in = stand_in(target, false);
    stand_in.file_names.push("librccl.so");
    stand_in
}

/// Cards of `target` with neither hipRTC nor rocBLAS.
pub fn stand_in_without_compiler(target: &str) -> StandIn {
    StandIn { file_names: vec![RUNTIME], ..stand_in(target, false) }
}

/// Cards of `target`, without rocBLAS, whose compiler first edits each source by this script of `sed`'s.
pub fn stand_in_with_flaw(target: &str, script: &str) -> StandIn {
    let compiler = concat!(env!("CARGO_MANIFEST_DIR"), "/flawed-compiler");
    stand_in(target, false).with("HIP_STAND_IN_CXX", compiler).with("HIP_STAND_IN_FLAW", script)
}

/// Makes the `nth` call of `function` from now, where 1 is the next, fail with `status`.
pub fn fail(function: &str, nth: u64, status: c_int) {
    type Fail = unsafe extern "C" fn(*const c_char, u64, c_int);
    // SAFETY: this is the function's signature, and the string outlives the call.
    unsafe { symbol::<Fail>("kernary_stand_in_fail")(c_string(function).as_ptr(), nth, status) }
}

/// How often `function` has been called.
pub fn calls(function: &str) -> u64 {
    type Calls = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: as in `fail`.
    unsafe { symbol::<Calls>("kernary_stand_in_calls")(c_string(function).as_ptr()) }
}

/// How many calls have failed, other than by injection. This shows the errors that a destructor swallows.
pub fn refusals() -> u64 {
    // SAFETY: this is the function's signature.
    unsafe { symbol::<unsafe extern "C" fn() -> u64>("kernary_stand_in_refusals")() }
}

/// How many objects of `kind`, such as `streams`, exist.
pub fn live(kind: &str) -> u64 {
    type Live = unsafe extern "C" fn(*const c_char) -> i64;
    // SAFETY: as in `fail`.
    let count = unsafe { symbol::<Live>("kernary_stand_in_live")(c_string(kind).as_ptr()) };
    count.try_into().unwrap_or_else(|_| panic!("the stand-in does not count {kind}"))
}

/// # Safety
/// `F` must be the type of the function.
unsafe fn symbol<F: Copy>(name: &str) -> F {
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        let folder = std::env::var_os("KERNARY_LIBRARY_PATH").expect("a stand-in is selected");
        // SAFETY: the stand-in has no initializers.
        unsafe { Library::new(Path::new(&folder).join(RUNTIME)) }.expect("the stand-in loads")
    });
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    *unsafe { LIBRARY.get(name) }.expect("the library is the stand-in")
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("names hold no NUL")
}
