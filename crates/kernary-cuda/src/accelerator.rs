//! The trait, on a CUDA device.
#![allow(unsafe_code, reason = "the trait is unsafe")]

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
use kernary_core::backend::{Accelerator, Allocation, DeviceInfo, Mem, Recording, Stream};
use kernary_core::{Error, Fault, Result, Target};

use crate::architecture::{Architecture, OLDEST_CAPABILITY};
use crate::context::Context;
use crate::driver::call;
use crate::graph::{self, Graph};
use crate::memory::Memory;
use crate::nvrtc;

pub(crate) struct Cuda {
    context: Arc<Context>,
    info: DeviceInfo,
    target: Target,
    has_pools: bool,
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Arc::new(Context::open(ordinal)?);
        let major = context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let capability =
            (10 * major + context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
        if capability < OLDEST_CAPABILITY {
            let reason = format!(
                "{} is sm_{capability}, but sm_{OLDEST_CAPABILITY} or later is needed",
                context.model()?
            );
            return Err(Error::unavailable(&context.name, reason));
        }
        let (compiler, driver_version) = (nvrtc::get(), context.driver_version);
        let architecture = Architecture::new(
            capability,
            context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            compiler.as_ref().map_or(driver_version, |compiler| compiler.version.min(driver_version)),
        );
        let mut info = DeviceInfo::new(&context.name, context.model()?, &architecture.limits.name);
        info.memory_bytes = Some(context.memory_bytes()? as u64);
        info.details.push(("driver".into(), format!("CUDA {driver_version}")));
        info.details.extend(compiler.iter().map(|compiler| ("nvrtc".into(), compiler.to_string())));
        info.handicap =
            compiler.and_then(|compiler| compiler.require_support(capability)).err().map(|e| e.to_string());
        Ok(Self {
            target: crate::kernels(&context.name, architecture, Some(Arc::clone(&context))),
            has_pools: context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            context,
            info,
        })
    }
}

// SAFETY: all work goes to one stream, and the conformance suite holds each kernel to its operands.
unsafe impl Accelerator for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        // The pool would take all that is free before it failed, or reject the size as invalid.
        if self.info.memory_bytes.is_some_and(|total| bytes as u64 > total) {
            return Err(Error::out_of_memory(&self.info.name, bytes));
        }
        Ok(Box::new(Memory::zeroed(&self.context, bytes, self.has_pools)?))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        let _entered = self.context.enter()?;
        let (mut memory_type, host) = (0, src.as_ptr().cast());
        // SAFETY: the caller vouches for `dst`. The driver stages ordinary memory before it returns, but reads
        // pinned memory later, so that is waited for.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(dst.address(), host, src.len(), self.context.queue()))?;
            call!(cuPointerGetAttributes(
                1,
                &mut { CU_POINTER_ATTRIBUTE_MEMORY_TYPE },
                &mut (&raw mut memory_type).cast(),
                host as u64
            ))?;
        }
        if memory_type == 0u32 { Ok(()) } else { self.context.synchronize() }
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        let _entered = self.context.enter()?;
        if !dst.is_empty() {
            // SAFETY: the caller vouches for `src`, and `dst` stays borrowed until the wait below.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(
                    dst.as_mut_ptr().cast(),
                    src.address(),
                    dst.len(),
                    self.context.queue()
                ))?
            };
        }
        self.context.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.context.fault().take()
    }

    fn capture(&self, launches: &mut dyn FnMut(Stream) -> Result<()>) -> Result<Option<Box<dyn Recording>>> {
        Ok(Some(Box::new(Graph::capture(&self.context, launches)?)))
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        graph::time(&self.context, work)
    }
}
