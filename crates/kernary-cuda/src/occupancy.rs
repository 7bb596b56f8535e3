//! How large a cluster fits the device. MIG and MPS can leave a process fewer than eight multiprocessors of a group.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUresult;
use kernary_core::{Error, Result};
use kernary_simt::{Arch, Launch};

use crate::driver::{api, check};
use crate::launch::{self, Configuration};
use crate::runtime::Context;

/// The driver answers only for a kernel. This one is given a whole multiprocessor's shared memory for each block, so a
/// cluster of any other fits wherever one of its own does.
const PROBE: &CStr = c".version 7.8 .target sm_90 .address_size 64 .visible .entry probe() { ret; }";

/// The most blocks in a cluster, up to the architecture's limit. Each device is asked once.
pub(crate) fn cluster_blocks(context: &Context, limits: &Arch) -> Result<usize> {
    static KNOWN: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if !known.contains_key(&context.name) {
        let blocks = if limits.cluster_blocks > 1 { ask(context, limits)? } else { 1 };
        known.insert(context.name.clone(), blocks);
    }
    Ok(known[&context.name])
}

fn ask(context: &Context, limits: &Arch) -> Result<usize> {
    let (_entered, mut module) = (context.enter()?, ptr::null_mut());
    let out_of_memory = || Error::out_of_memory(&context.name, PROBE.count_bytes());
    // SAFETY: the text ends in a NUL, and the driver writes one handle.
    match unsafe { api::cuModuleLoadData(&mut module, PROBE.as_ptr().cast()) } {
        // Such a driver cannot be asked. If a cluster then does not fit, its launch says what to do.
        CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND | CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED => {
            return Ok(limits.cluster_blocks);
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(out_of_memory()),
        status => check("cuModuleLoadData", status)?,
    }
    let probe = Launch { shared_bytes: limits.shared_bytes, ..Launch::new("probe", 1, limits.wave) };
    // SAFETY: the module is loaded in this context.
    let function = unsafe { launch::function(context, module.cast(), probe)? }.ok_or_else(out_of_memory)?;
    for blocks in (1..=limits.cluster_blocks.ilog2()).rev().map(|power| 1 << power) {
        let mut configuration = Configuration::new(Launch { blocks, cluster: blocks, ..probe }, false);
        let mut clusters = 0;
        // SAFETY: the function is loaded, and the driver writes one integer.
        let status = unsafe {
            api::cuOccupancyMaxActiveClusters(&mut clusters, function, &configuration.on(ptr::null_mut()))
        };
        if status != CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE {
            check("cuOccupancyMaxActiveClusters", status)?;
        }
        if clusters > 0 {
            return Ok(blocks);
        }
    }
    Ok(1)
}
