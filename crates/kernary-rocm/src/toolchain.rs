//! Compiling and launching the kernels of `kernary-simt`.
#![allow(unsafe_code, reason = "HIP's C interface")]

use std::ffi::{CString, c_uint};
use std::ptr;
use std::sync::Arc;

use kernary_core::Result;
use kernary_core::backend::Stream;
use kernary_simt::device::{Handle, Object, Toolchain};
use kernary_simt::{Function, Launch};

use crate::architecture::without_features;
use crate::hip::{self, call};
use crate::hiprtc;
use crate::runtime::{Context, Rocm, made};

pub(crate) struct RocmToolchain {
    pub target_id: String,
    /// The policy's.
    pub flags: Vec<String>,
}

// SAFETY: the code is hipRTC's.
unsafe impl Toolchain for RocmToolchain {
    type Runtime = Rocm;

    fn require_support(&self) -> Result<()> {
        hiprtc::get()?.require_support(&self.target_id)
    }

    fn architecture(&self) -> String {
        without_features(&self.target_id).into()
    }

    fn flags(&self) -> &[String] {
        &self.flags
    }

    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        hiprtc::get()?.compile(name, text, &self.target_id, &self.flags)
    }

    unsafe fn prepare(
        &self,
        context: &Arc<Context>,
        module: Object,
        launch: Launch,
    ) -> Result<Option<Box<dyn Function>>> {
        let (hip, entry) =
            (context.runtime().hip, CString::new(launch.entry).expect("entry names hold no NUL"));
        // SAFETY: the module is loaded, and HIP writes one handle.
        let function = made(|out| unsafe { call!(hip, hipModuleGetFunction(out, module, entry.as_ptr())) })?;
        Ok(Some(Box::new(Loaded { context: Arc::clone(context), function: Handle(function), launch })))
    }
}

struct Loaded {
    context: Arc<Context>,
    function: Handle<Object>,
    launch: Launch,
}

impl Function for Loaded {
    unsafe fn launch(&self, stream: Stream, params: &[u8]) -> Result<()> {
        let Launch { blocks, threads, shared_bytes, .. } = self.launch;
        let [blocks, threads, shared_bytes] = [blocks, threads, shared_bytes].map(|count| count as c_uint);
        let (function, stream, mut size) = (self.function.0, self.context.stream(stream), params.len());
        // The one way to pass arguments that every release documents.
        let mut extra = [
            ptr::without_provenance_mut(hip::HIP_LAUNCH_PARAM_BUFFER_POINTER),
            params.as_ptr().cast_mut().cast(),
            ptr::without_provenance_mut(hip::HIP_LAUNCH_PARAM_BUFFER_SIZE),
            (&raw mut size).cast(),
            ptr::without_provenance_mut(hip::HIP_LAUNCH_PARAM_END),
        ];
        let (_entered, hip) = (self.context.enter()?, self.context.runtime().hip);
        let (none, extra) = (ptr::null_mut(), extra.as_mut_ptr());
        // SAFETY: the kernel's one argument is `params`, which the caller vouches for and HIP copies.
        unsafe {
            call!(
                hip,
                hipModuleLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    none,
                    extra
                )
            )
        }
    }
}
