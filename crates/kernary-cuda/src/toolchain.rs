//! Compiling and launching the kernels of `kernary-simt`.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ffi::CString;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUfunction, CUlaunchAttribute, CUlaunchConfig, CUresult};
use kernary_core::Result;
use kernary_core::backend::Stream;
use kernary_simt::device::{Handle, Object, Toolchain, Version};
use kernary_simt::{Function, Launch};

use crate::architecture::HOPPER;
use crate::driver::{self, api, call};
use crate::nvrtc;
use crate::runtime::{Context, Cuda};

pub(crate) struct CudaToolchain {
    pub capability: u32,
    /// The policy's.
    pub flags: Vec<String>,
}

// SAFETY: the code is NVRTC's.
unsafe impl Toolchain for CudaToolchain {
    type Runtime = Cuda;

    fn require_support(&self) -> Result<()> {
        nvrtc::get()?.require_support(self.capability)
    }

    fn flags(&self) -> &[String] {
        &self.flags
    }

    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        nvrtc::get()?.compile(name, text, self.capability, &self.flags)
    }

    unsafe fn prepare(
        &self,
        context: &Arc<Context>,
        module: Object,
        launch: Launch,
    ) -> Result<Option<Box<dyn Function>>> {
        let (cuda, mut function) = (context.runtime(), ptr::null_mut());
        let entry = CString::new(launch.entry).expect("entry names hold no NUL");
        let most_shared = cuda.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as i32;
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
        // Graphs can record an early start from CUDA 12.3 on. On an H200 it saves about 0.5 µs a launch.
        let starts_early =
            self.capability >= HOPPER && cuda.driver_version >= Version(12, 3) && !launch.is_cooperative;
        Ok(Some(Box::new(Loaded {
            context: Arc::clone(context),
            function: Handle(function),
            launch,
            starts_early,
        })))
    }
}

struct Loaded {
    context: Arc<Context>,
    function: Handle<CUfunction>,
    launch: Launch,
    /// Whether the kernel may start while the one before it drains; see `await_earlier_kernels` in the prelude.
    starts_early: bool,
}

impl Function for Loaded {
    unsafe fn launch(&self, stream: Stream, params: &[u8]) -> Result<()> {
        let Launch { blocks, threads, shared_bytes, cluster, is_cooperative, .. } = self.launch;
        // SAFETY: a zeroed attribute is one that the driver ignores.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        let mut count = 0;
        if self.starts_early {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        if is_cooperative {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attributes[count].value.cooperative = 1;
            count += 1;
        }
        if cluster > 1 {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count].value.clusterDim.x = cluster as u32;
            attributes[count].value.clusterDim.y = 1;
            attributes[count].value.clusterDim.z = 1;
            count += 1;
        }
        let config = CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: self.context.stream(stream).cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        let (_entered, mut arguments) = (self.context.enter()?, [params.as_ptr().cast_mut().cast()]);
        // SAFETY: the kernel's one argument is `params`, which the caller vouches for and the driver copies.
        unsafe { call!(cuLaunchKernelEx(&config, self.function.0, arguments.as_mut_ptr(), ptr::null_mut())) }
    }
}

#[cfg(test)]
#[allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]
mod tests {
    use std::io::Write;

    use kernary_core::Error;
    use kernary_simt::Driver;
    use kernary_simt::device::Modules;

    use super::*;

    #[test]
    fn a_kernel_that_does_not_compile_leaves_the_others_alone() {
        if let Err(error) = nvrtc::get() {
            return writeln!(std::io::stderr(), "skipped a failing compile: {error}").unwrap();
        }
        let (modules, launch) =
            (Modules::new(CudaToolchain { capability: 80, flags: Vec::new() }, None), Launch::new("k", 1, 1));
        let kernel = |body| format!("extern \"C\" __global__ void k() {{ {body} }}");
        let for_hopper =
            modules.load("hopper.cu", &kernel("asm volatile(\"barrier.cluster.arrive;\");"), launch);
        assert!(matches!(for_hopper, Err(Error::Compile { log, .. }) if log.contains("sm_90")));
        assert!(modules.load("portable.cu", &kernel(""), launch).is_ok());
    }
}
