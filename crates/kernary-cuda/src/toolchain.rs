//! Compiling the kernels of `kernary-simt`, and preparing their launches.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::sync::Arc;

use kernary_core::Result;
use kernary_simt::device::{Object, Toolchain, Version};
use kernary_simt::{Function, Launch};

use crate::architecture::HOPPER;
use crate::launch::{self, Loaded};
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

    fn architecture(&self) -> String {
        format!("sm_{}", self.capability)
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
        // Graphs can record an early start from CUDA 12.3 on. On an H200 it saves about 0.5 µs a launch.
        let starts_early = self.capability >= HOPPER && context.runtime().driver_version >= Version(12, 3);
        // SAFETY: the caller vouches for the module and the context.
        unsafe {
            let Some(function) = launch::function(context, module, launch)? else { return Ok(None) };
            Ok(Some(Box::new(Loaded::new(context, function, launch, starts_early)?)))
        }
    }
}

#[cfg(test)]
mod tests {
    use kernary_core::Error;
    use kernary_simt::Driver;
    use kernary_simt::device::Modules;

    use super::*;

    #[test]
    fn a_kernel_that_does_not_compile_leaves_the_others_alone() {
        if let Err(error) = nvrtc::get() {
            return crate::card::skip("a failing compile", error);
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
