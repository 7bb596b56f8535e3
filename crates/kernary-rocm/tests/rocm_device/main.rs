//! What the conformance suite cannot see: devices, streams, failures and leaks, through the production loader.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(unsafe_code, reason = "the tests play a framework with its own streams")]

mod failures;
mod installations;
mod life_cycle;
mod memory;

use std::ffi::{c_int, c_uint};

use kernary_core::backend::Library;
use kernary_core::ops::{Gemm, RmsNorm};
use kernary_core::{DType, Device, Layout, Result, c_functions};
use stand_in_setup::{StandIn, hip};

/// Keeps compiled kernels from one run to the next.
fn cards(targets: &str) -> StandIn {
    hip::stand_in(targets, true).with("KERNARY_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"))
}

c_functions!(Framework {
    fn hipGetDevice(*mut c_int) -> c_int;
    fn hipSetDevice(c_int) -> c_int;
    fn hipGetLastError() -> c_int;
    fn hipStreamCreateWithFlags(*mut u64, c_uint) -> c_int;
    fn hipStreamSynchronize(u64) -> c_int;
    fn hipStreamDestroy(u64) -> c_int;
});

/// Another user of the same runtime.
fn framework() -> Framework {
    // SAFETY: the stand-in has no initializers.
    let library = unsafe { Library::open(&kernary_core::env::library_path()[0].join("libamdhip64.so")) };
    Framework::load(&library.unwrap()).unwrap()
}

fn current_device() -> c_int {
    let mut device = -1;
    // SAFETY: HIP writes one integer.
    assert_eq!(unsafe { (framework().hipGetDevice)(&mut device) }, 0);
    device
}

/// How many objects of each kind exist. Modules are left out: they stay loaded on purpose.
fn live() -> [(&'static str, u64); 7] {
    ["allocations", "host allocations", "streams", "events", "graphs", "programs", "rocblas handles"]
        .map(|kind| (kind, hip::live(kind)))
}

const X: [f32; 4] = [2.0, -2.0, 0.0, 3.0];
const NORMALIZED: [f32; 4] = [1.0, -1.0, 0.0, std::f32::consts::SQRT_2];
/// `NORMALIZED` times `X`.
const PRODUCT: [f32; 4] = [2.0, -5.0, 0.0, 3.0 * std::f32::consts::SQRT_2];

fn assert_close(found: &[f32], expected: [f32; 4]) {
    let is_close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4);
    assert!(found.len() == 4 && is_close, "{found:?} is not {expected:?}");
}

fn square() -> Layout {
    Layout::new(DType::F32, &[2, 2]).unwrap()
}

/// Uses each part of the backend: memory, a compiled kernel, a product, a graph and a timer. Checks the answer.
fn work(device: &Device) -> Result<()> {
    let x = device.upload(&X, &[2, 2])?;
    let (mut y, mut z) = (device.zeros(square())?, device.zeros(square())?);
    device.time(|| device.run(RmsNorm::new(&x, &mut y)))?;
    let mut graph = device.capture(vec![device.plan(Gemm::new(&y, &x, &mut z))?])?;
    // SAFETY: the tensors are alive, and this thread's alone.
    unsafe { graph.replay()? };
    assert_close(&device.download(&z)?, PRODUCT);
    drop((x, y, z, graph));
    device.synchronize()
}
