//! Green contexts: parts of a card that a program has set aside. They share the primary context's memory and modules,
//! and reach kernary as the streams that a framework gives it.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::{c_int, c_uint};
use std::ptr;

use cudarc::driver::sys::CUresult;
use kernary_core::{Result, c_functions};
use kernary_simt::device::Object;
use once_cell::sync::Lazy;

use crate::driver::{self, check};

// These came with CUDA 12.4, so cudarc may have been built without them.
c_functions!(Api {
    fn cuStreamGetGreenCtx(Object, *mut Object) -> CUresult;
    fn cuGreenCtxGetDevResource(Object, *mut Resource, c_int) -> CUresult;
});

const CU_DEV_RESOURCE_TYPE_SM: c_int = 1;

/// A `CUdevResource` of that type, with room for it to grow.
#[repr(C, align(8))]
struct Resource {
    header: [u8; 96],
    multiprocessors: c_uint,
    rest: [u8; 412],
}

/// The multiprocessors of the green context that `stream` belongs to, if it belongs to one.
///
/// # Safety
/// The stream must be live, or be a default stream while a context is current.
pub(crate) unsafe fn multiprocessors(stream: Object) -> Result<Option<usize>> {
    static API: Lazy<Option<Api>> = Lazy::new(|| Api::load(driver::library()?).ok());
    let Some(api) = &*API else { return Ok(None) };
    let mut green = ptr::null_mut();
    let mut resource = Resource { header: [0; 96], multiprocessors: 0, rest: [0; 412] };
    // SAFETY: the caller vouches for the stream, and each call writes one value.
    unsafe {
        check("cuStreamGetGreenCtx", (api.cuStreamGetGreenCtx)(stream, &mut green))?;
        if green.is_null() {
            return Ok(None);
        }
        let status = (api.cuGreenCtxGetDevResource)(green, &mut resource, CU_DEV_RESOURCE_TYPE_SM);
        check("cuGreenCtxGetDevResource", status)?;
    }
    Ok(Some(resource.multiprocessors as usize))
}
