//! Streams, threads and contexts, which the conformance suite cannot see. These need a GPU.
#![allow(unsafe_code, reason = "the tests play a framework with its own streams")]
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

use std::io::Write;

use cudarc::driver::{result, sys};
use kernary_core::backend::Stream;
use kernary_core::ops::LayerNorm;
use kernary_core::{DType, Device, Layout};

const ROW: [f32; 4] = [1.5, 0.0, 0.0, 0.0];

fn device(test: &str) -> Option<Device> {
    let skip = |error: &_| writeln!(std::io::stderr(), "skipped {test}: {error}").unwrap();
    let count = kernary_cuda::device_count().inspect_err(skip).ok()?;
    Some(kernary_cuda::open(count - 1).unwrap())
}

fn assert_normalized(y: &[f32]) {
    let expected = [1.7320, -0.5773, -0.5773, -0.5773];
    assert!(y.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4), "{y:?}");
}

fn last_context() -> sys::CUcontext {
    let ordinal = kernary_cuda::device_count().unwrap() as i32 - 1;
    // SAFETY: the device exists, and its context is never released.
    unsafe { result::primary_ctx::retain(result::device::get(ordinal).unwrap()).unwrap() }
}

#[test]
fn a_plan_follows_slow_work_on_the_callers_stream() {
    let Some(device) = device("streams") else { return };
    let zeros = |shape: &[usize]| device.zeros(Layout::new(DType::F32, shape).unwrap()).unwrap();
    let (x, mut y, ballast) = (zeros(&[1, 4]), zeros(&[1, 4]), zeros(&[1 << 26]));
    let plan = device.plan(LayerNorm::new(&x, &mut y)).unwrap();
    device.synchronize().unwrap();
    // SAFETY: the tensors outlive the wait, and nothing else uses them until then.
    unsafe {
        result::ctx::set_current(last_context()).unwrap();
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        for _ in 0..200 {
            sys::cuMemsetD32Async(ballast.view().address(), 1, 1 << 26, stream).result().unwrap();
        }
        sys::cuMemsetD32Async(x.view().address(), ROW[0].to_bits(), 1, stream).result().unwrap();
        plan.launch(Stream::Raw(stream as u64), None).unwrap();
        result::stream::synchronize(stream).unwrap();
    }
    assert_normalized(&device.download(&y).unwrap());
}

#[test]
fn work_goes_to_the_tensors_device_and_the_threads_context_is_kept() {
    let Some(device) = device("contexts") else { return };
    let x = device.upload(&ROW, &[1, 4]).unwrap();
    let run_on_a_new_thread = || {
        assert_eq!(result::ctx::get_current().unwrap(), None);
        let mut y = device.zeros(x.layout()).unwrap();
        device.run(LayerNorm::new(&x, &mut y)).unwrap();
        assert_normalized(&device.download(&y).unwrap());
        assert_eq!(result::ctx::get_current().unwrap(), None);
    };
    std::thread::scope(|scope| scope.spawn(run_on_a_new_thread).join().unwrap());
}

#[test]
fn a_device_past_the_last_is_an_error() {
    let Some(_) = device("ordinals") else { return };
    let count = kernary_cuda::device_count().unwrap();
    let error = kernary_cuda::open(count).unwrap_err().to_string();
    assert!(error.contains(&format!("the last device is cuda:{}", count - 1)), "{error}");
}
