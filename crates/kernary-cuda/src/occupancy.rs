//! How large a cluster fits the device. MIG and MPS can leave a process fewer than eight multiprocessors of a group.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use kernary_core::{Error, Result};
use kernary_simt::Launch;
use kernary_simt::device::Modules;

use crate::architecture::Architecture;
use crate::driver::{api, check};
use crate::launch::{self, Configuration};
use crate::runtime::Context;
use crate::toolchain::CudaToolchain;

/// The driver answers only for a kernel. This one is given a whole multiprocessor's shared memory for each block, so a
/// cluster of any other fits wherever one of its own does.
const PROBE: &str = "extern \"C\" __global__ void probe() {}";

/// The most blocks in a cluster, up to the architecture's limit.
pub(crate) fn cluster_blocks(context: &Arc<Context>, architecture: &Architecture) -> Result<usize> {
    let Architecture { capability, ref limits } = *architecture;
    if limits.cluster_blocks == 1 {
        return Ok(1);
    }
    let modules = Modules::new(CudaToolchain { capability, flags: Vec::new() }, Some(Arc::clone(context)));
    let (module, code_bytes) = modules.module("probe.cu", PROBE)?;
    let probe = Launch { shared_bytes: limits.shared_bytes, ..Launch::new("probe", 1, limits.wave) };
    let _entered = context.enter()?;
    // SAFETY: the module is loaded in this context.
    let function = unsafe { launch::function(context, module, probe)? };
    let function = function.ok_or_else(|| Error::out_of_memory(&context.name, code_bytes))?;
    for blocks in (1..=limits.cluster_blocks.ilog2()).rev().map(|power| 1 << power) {
        let mut configuration = Configuration::new(Launch { blocks, cluster: blocks, ..probe }, false);
        let mut clusters = 0;
        // SAFETY: the function is loaded, and the driver writes one integer.
        let status = unsafe {
            api::cuOccupancyMaxActiveClusters(
                &mut clusters,
                function,
                &configuration.on(std::ptr::null_mut()),
            )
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
