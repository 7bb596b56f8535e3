//! The stand-in must notice the mistakes that it is there for. These tests make them, through its C interface.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call is plain use of the C interface")]

mod host;
mod kernels;
mod products;

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::api::Library;
use crate::api::device::*;
use crate::api::hiprtc::*;
use crate::api::memory::*;
use crate::api::module::*;
use crate::api::stream::*;
use crate::runtime::Handle;
use crate::status::Status;

/// The library, started afresh and held by one test, with a stream on its first device.
struct Gpu {
    stream: Handle,
    _turn: MutexGuard<'static, ()>,
}

/// What a function writes through its pointer.
#[track_caller]
fn made<T: Default>(function: impl FnOnce(Option<&mut T>) -> Status) -> T {
    let mut value = T::default();
    ok(function(Some(&mut value)));
    value
}

fn text_of(status: Status) -> String {
    unsafe { CStr::from_ptr(hipGetErrorString(status)) }.to_string_lossy().into_owned()
}

#[track_caller]
fn ok(status: Status) {
    assert_eq!(status, 0, "{}", text_of(status));
}

#[track_caller]
fn refused(status: Status, expected: Status, words: &str) {
    let text = text_of(status);
    assert!(status == expected && text.contains(words), "status {status}: {text}");
}

/// The code for `source` on the current device, or the log.
fn compile(source: &str) -> Result<Vec<u8>, String> {
    let source = CString::new(source).unwrap();
    unsafe {
        let program = made(|out| hiprtcCreateProgram(out, source.as_ptr(), c"test.cu".as_ptr(), 0, 0, 0));
        let status = hiprtcCompileProgram(program, 0, ptr::null());
        let mut code = vec![0; made(|out| hiprtcGetCodeSize(program, out))];
        let mut log = vec![0; made(|out| hiprtcGetProgramLogSize(program, out))];
        ok(hiprtcGetCode(program, code.as_mut_ptr()));
        ok(hiprtcGetProgramLog(program, log.as_mut_ptr()));
        if status == 0 { Ok(code) } else { Err(String::from_utf8(log).unwrap()) }
    }
}

/// A kernel `k` for up to 256 threads, whose `body` starts on line 1 and sees `float* data` and its thread `t`.
fn source(body: &str) -> String {
    format!(
        "struct Params {{ float* data; }}; constexpr int THREADS = 256; \
         extern \"C\" __global__ void __launch_bounds__(THREADS) k(Params p) {{ \
         float* data = p.data; int t = threadIdx.x; {body} }}"
    )
}

fn kernel(body: &str) -> Handle {
    let code = compile(&source(body)).unwrap_or_else(|log| panic!("{log}"));
    let module = made(|out| unsafe { hipModuleLoadData(out, code.as_ptr()) });
    made(|out| unsafe { hipModuleGetFunction(out, module, c"k".as_ptr()) })
}

impl Gpu {
    fn new(target: &str) -> Self {
        Self::with(&[("TARGET", target)])
    }

    fn with(variables: &[(&str, &str)]) -> Self {
        let _turn = Self::restart(variables);
        ok(hipSetDevice(0));
        Self { stream: made(|out| hipStreamCreateWithFlags(out, 1)), _turn }
    }

    fn restart(variables: &[(&str, &str)]) -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        *Library::lock() = Library::new(|wanted| {
            let found = variables.iter().find(|(name, _)| wanted.strip_prefix("HIP_STAND_IN_") == Some(name));
            found.map(|&(_, value)| value.into())
        });
        turn
    }

    fn upload(&self, values: &[f32]) -> usize {
        let address = made(|out| hipMalloc(out, size_of_val(values)));
        ok(unsafe { hipMemcpyHtoDAsync(address, values.as_ptr() as _, size_of_val(values), self.stream) });
        address
    }

    fn download(&self, address: usize, count: usize) -> Vec<f32> {
        let mut values = vec![0.0; count];
        ok(unsafe { hipMemcpyDtoHAsync(values.as_mut_ptr() as _, address, 4 * count, self.stream) });
        values
    }

    fn launch(&self, kernel: Handle, [blocks, threads, shared_bytes]: [u32; 3], data: usize) -> Status {
        let (arguments, extra) = ([(&raw const data).cast()], ptr::null());
        unsafe {
            hipModuleLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                self.stream,
                arguments.as_ptr(),
                extra,
            )
        }
    }

    /// What one block leaves in a float for each of its threads, which start as 0, 1, 2...
    fn run(&self, kernel: Handle, threads: u32) -> Vec<f32> {
        let data = self.upload(&(0..threads).map(|t| t as f32).collect::<Vec<_>>());
        ok(self.launch(kernel, [1, threads, 0], data));
        self.download(data, threads as usize)
    }

    /// The status of the wait for one block with 1,000 bytes of data and 16 of dynamic shared memory.
    fn outcome(&self, body: &str, threads: u32) -> Status {
        ok(self.launch(kernel(body), [1, threads, 16], self.upload(&[0.0; 250])));
        hipStreamSynchronize(self.stream)
    }
}
