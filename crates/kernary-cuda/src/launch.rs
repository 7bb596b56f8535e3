//! Launching a kernel.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::CString;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUfunction, CUlaunchAttribute, CUlaunchConfig, CUresult};
use kernary_core::backend::Stream;
use kernary_core::{Error, Result};
use kernary_simt::device::{Handle, Object};
use kernary_simt::{Function, Launch};

use crate::driver::{self, api, call};
use crate::runtime::Context;
use crate::{green, policy};

/// The entry point of `launch`, allowed the shared memory that it needs. `None` if there is no memory for its code.
///
/// # Safety
/// `module` must be loaded in `context`, which must be entered.
pub(crate) unsafe fn function(
    context: &Context,
    module: Object,
    launch: Launch,
) -> Result<Option<CUfunction>> {
    let (entry, mut function) =
        (CString::new(launch.entry).expect("entry names hold no NUL"), ptr::null_mut());
    let most_shared =
        context.runtime().attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as i32;
    // SAFETY: the module is loaded, and each call writes one value.
    unsafe {
        match api::cuModuleGetFunction(&mut function, module.cast(), entry.as_ptr()) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
            status => driver::check("cuModuleGetFunction", status)?,
        }
        if launch.shared_bytes > 0 {
            // Other problems share the function, so allow the most there is rather than this one's need.
            let mut fixed = 0;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            call!(cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                most_shared - fixed
            ))?;
        }
    }
    Ok(Some(function))
}

/// A launch in the driver's terms.
pub(crate) struct Configuration {
    launch: Launch,
    attributes: [CUlaunchAttribute; 2],
    count: usize,
}

impl Configuration {
    pub fn new(launch: Launch, starts_early: bool) -> Self {
        // SAFETY: a zeroed attribute is one that the driver ignores.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        let mut count = 0;
        if launch.is_cooperative {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attributes[count].value.cooperative = 1;
            count += 1;
        } else if starts_early {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        if launch.cluster > 1 {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count].value.clusterDim.x = launch.cluster as u32;
            attributes[count].value.clusterDim.y = 1;
            attributes[count].value.clusterDim.z = 1;
            count += 1;
        }
        Self { launch, attributes, count }
    }

    /// The result points into `self`.
    pub fn on(&mut self, stream: Object) -> CUlaunchConfig {
        CUlaunchConfig {
            gridDimX: self.launch.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.launch.shared_bytes as u32,
            hStream: stream.cast(),
            attrs: self.attributes.as_mut_ptr(),
            numAttrs: self.count as u32,
        }
    }
}

pub(crate) struct Loaded {
    context: Arc<Context>,
    function: Handle<CUfunction>,
    launch: Launch,
    /// For a cooperative launch, the blocks that fit a multiprocessor.
    residents: Option<usize>,
    /// Whether the kernel may start while the one before it drains; see `await_earlier_kernels` in the prelude.
    starts_early: bool,
}

impl Loaded {
    /// # Safety
    /// `function` must be that of `launch` in `context`, which must be entered.
    pub unsafe fn new(
        context: &Arc<Context>,
        function: CUfunction,
        launch: Launch,
        starts_early: bool,
    ) -> Result<Self> {
        let residents = launch.is_cooperative.then(|| {
            let (mut blocks, threads, shared) = (0, launch.threads as i32, launch.shared_bytes);
            // SAFETY: the function is loaded, and the driver writes one integer.
            unsafe {
                call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function, threads, shared))
            }
            .map(|()| blocks as usize)
        });
        let (context, function) = (Arc::clone(context), Handle(function));
        Ok(Self { context, function, launch, residents: residents.transpose()?, starts_early })
    }
}

impl Function for Loaded {
    unsafe fn launch(&self, stream: Stream, params: &[u8]) -> Result<()> {
        let (cuda, stream, mut launch) = (self.context.runtime(), self.context.stream(stream), self.launch);
        let _entered = cuda.enter_for(stream)?;
        if let Some(residents) = self.residents {
            // SAFETY: the caller vouches for the stream.
            let multiprocessors = unsafe { green::multiprocessors(stream)? }.unwrap_or(cuda.multiprocessors);
            launch.blocks = launch.blocks.min(residents * multiprocessors);
        }
        let mut configuration = Configuration::new(launch, self.starts_early);
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the kernel's one argument is `params`, which the caller vouches for and the driver copies.
        let status = unsafe {
            api::cuLaunchKernelEx(
                &configuration.on(stream),
                self.function.0,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        if status == CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE {
            let (cluster, key) = (launch.cluster, policy::CLUSTER_BLOCKS);
            let message = format!(
                "the stream's part of {} has no room for a cluster of {cluster} blocks. Give its green context a \
                 whole group of 8 multiprocessors, or set `{key} = 1` in the policy's section `cuda`",
                self.context.name
            );
            return Err(Error::driver("cuLaunchKernelEx", message));
        }
        driver::check("cuLaunchKernelEx", status)
    }
}
