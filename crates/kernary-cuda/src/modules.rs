//! Compiling, loading and launching the kernels of `kernary-simt`.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUfunction, CUlaunchAttribute, CUlaunchConfig, CUmodule};
use kernary_core::backend::Stream;
use kernary_core::{Error, Refusal, Result};
use kernary_simt::{Driver, Function, Launch};
use once_cell::sync::OnceCell;

use crate::architecture::{HOPPER, Version};
use crate::context::{Context, Handle};
use crate::driver::call;
use crate::nvrtc;

pub(crate) struct Modules {
    capability: u32,
    /// `None` for a target with no card, whose kernels compile but do not load.
    context: Option<Arc<Context>>,
    /// By source text. Modules are never unloaded, since captured graphs point into them.
    loaded: Mutex<HashMap<String, Arc<OnceCell<Handle<CUmodule>>>>>,
}

impl Modules {
    pub fn new(capability: u32, context: Option<Arc<Context>>) -> Self {
        Self { capability, context, loaded: Mutex::default() }
    }

    fn module(&self, name: &str, text: &str) -> Result<CUmodule> {
        let cell = Arc::clone(
            self.loaded.lock().unwrap_or_else(PoisonError::into_inner).entry(text.into()).or_default(),
        );
        let load = || {
            let (code, mut module) = (nvrtc::get()?.compile(name, text, self.capability)?, ptr::null_mut());
            if let Some(context) = &self.context {
                let _entered = context.enter()?;
                // SAFETY: the code is NVRTC's, whole by the cache's checksum.
                unsafe { call!(cuModuleLoadData(&mut module, code.as_ptr().cast()))? };
            }
            Ok::<_, Error>(Handle(module))
        };
        cell.get_or_try_init(load).map(|module| module.0)
    }
}

impl Driver for Modules {
    fn refusal(&self) -> Option<Refusal> {
        self.context.as_ref()?;
        let error = nvrtc::get().and_then(|compiler| compiler.require_support(self.capability)).err()?;
        Some(Refusal::new(format!("cannot be compiled: {error}")))
    }

    fn load(&self, name: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>> {
        let module = self.module(name, text)?;
        let Some(context) = &self.context else { return Ok(Box::new(NotLoaded)) };
        let (_entered, mut function) = (context.enter()?, ptr::null_mut());
        let entry = CString::new(launch.entry).expect("entry names hold no NUL");
        let most_shared = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as i32;
        // SAFETY: the module is loaded, and each call writes one value.
        unsafe {
            call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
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
        let starts_early = self.capability >= HOPPER && context.driver_version >= Version(12, 3);
        Ok(Box::new(Loaded {
            context: Arc::clone(context),
            function: Handle(function),
            launch,
            starts_early,
        }))
    }

    fn fault_address(&self) -> u64 {
        self.context.as_ref().map_or(0, |context| context.fault_address)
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
        let Launch { blocks, threads, shared_bytes, cluster, .. } = self.launch;
        // SAFETY: a zeroed attribute is one that the driver ignores.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        let mut count = 0;
        if self.starts_early {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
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
            hStream: self.context.stream(stream),
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        let (_entered, mut arguments) = (self.context.enter()?, [params.as_ptr().cast_mut().cast()]);
        // SAFETY: the kernel's one argument is `params`, which the caller vouches for and the driver copies.
        unsafe { call!(cuLaunchKernelEx(&config, self.function.0, arguments.as_mut_ptr(), ptr::null_mut())) }
    }
}

struct NotLoaded;

impl Function for NotLoaded {
    unsafe fn launch(&self, _: Stream, _: &[u8]) -> Result<()> {
        Err(Error::unavailable("a launch", "a named target has no device"))
    }
}

#[cfg(test)]
#[allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_kernel_that_does_not_compile_leaves_the_others_alone() {
        if let Err(error) = nvrtc::get() {
            return writeln!(std::io::stderr(), "skipped a failing compile: {error}").unwrap();
        }
        let (modules, launch) = (Modules::new(80, None), Launch::new("k", 1, 1));
        let kernel = |body| format!("extern \"C\" __global__ void k() {{ {body} }}");
        let for_hopper =
            modules.load("hopper.cu", &kernel("asm volatile(\"barrier.cluster.arrive;\");"), launch);
        assert!(matches!(for_hopper, Err(Error::Compile { log, .. }) if log.contains("sm_90")));
        assert!(modules.load("portable.cu", &kernel(""), launch).is_ok());
    }
}
