//! RMSNorm on memory and a stream that hip-rs owns.

use std::error::Error;

use hip_rs::{HipError, MemoryPointer, sys};
use kernary_core::ops::RmsNorm;
use kernary_hip_rs::{open, stream, view, view_mut};

const SHAPE: [usize; 2] = [2, 4];
const X: [f32; 8] = [2.0, -2.0, 2.0, -2.0, 0.0, 0.0, 0.0, 3.0];
const EXPECTED: [f32; 8] = [1.0, -1.0, 1.0, -1.0, 0.0, 0.0, 0.0, 2.0];

fn main() -> Result<(), Box<dyn Error>> {
    let explain = |error: HipError| format!("{error:?}");
    let device = open(hip_rs::get_device().map_err(explain)?)?;
    let queue = hip_rs::Stream::create().map_err(explain)?;
    let mut x = MemoryPointer::<f32>::alloc(X.len()).map_err(explain)?;
    let mut y = MemoryPointer::<f32>::alloc(X.len()).map_err(explain)?;

    // SAFETY: the memory is on the current device, and it and the stream outlive the last wait.
    let found: Vec<f32> = unsafe {
        // hip-rs has no safe copy to or from the host, so kernary's serve. They use the device's own queue.
        device.write(view_mut(&device, &mut x, &SHAPE)?, &X)?;
        device.synchronize()?;

        let plan =
            device.plan(RmsNorm::new(view(&device, &x, &SHAPE)?, view_mut(&device, &mut y, &SHAPE)?))?;
        let mut scratch = MemoryPointer::<u8>::alloc(plan.scratch_bytes()).map_err(explain)?;
        plan.launch(stream(&queue), Some(view_mut(&device, &mut scratch, &[plan.scratch_bytes()])?))?;
        assert_eq!(sys::hipStreamSynchronize(queue.handle()), sys::hipError_t_hipSuccess);

        device.download(view(&device, &y, &SHAPE)?)?
    };
    println!("{found:?} on {device}");
    assert!(found.iter().zip(EXPECTED).all(|(found, expected)| (found - expected).abs() < 1e-5));
    Ok(())
}
