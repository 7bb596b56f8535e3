//! A compiler whose code is empty.

use std::ffi::c_int;

use crate::SUCCESS;

always!(SUCCESS => nvrtcCreateProgram nvrtcCompileProgram nvrtcDestroyProgram nvrtcGetErrorString);
always!(SUCCESS => nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN nvrtcGetPTXSize nvrtcGetPTX);

export! {
    // No release has this number, so the cache of compiled kernels keeps the two apart.
    fn nvrtcVersion(major: &mut c_int, minor: &mut c_int) { (*major, *minor) = (13, 999) }
    fn nvrtcGetNumSupportedArchs(count: &mut c_int) { *count = 1 }
    fn nvrtcGetSupportedArchs(capability: &mut c_int) { *capability = 90 }
}
