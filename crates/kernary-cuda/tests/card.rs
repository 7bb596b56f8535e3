//! Streams, threads, contexts and sizes, which the conformance suite cannot see. These need a GPU.
#![allow(unsafe_code, reason = "the tests play a framework with its own streams")]
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

use std::io::Write;

use cudarc::driver::{result, sys};
use kernary_core::backend::Stream;
use kernary_core::ops::{Lamb, LambConfig, LayerNorm};
use kernary_core::{Call, DType, Device, Layout, Result};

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

/// With tensors that fill the chip, pass it or are empty, which are too slow for the conformance suite's oracle.
#[test]
fn lamb_in_one_pass_gives_what_two_do() -> Result<()> {
    const LENS: [usize; 8] = [5, 7_000_001, 0, 6_400_000, 4097, 4_000_003, 3_000_000, 0];
    let Some(device) = device("LAMB in one pass") else { return Ok(()) };
    if device.info().architecture != "sm_90" {
        writeln!(std::io::stderr(), "skipped LAMB in one pass: the card is not sm_90").unwrap();
        return Ok(());
    }
    let mut random = fastrand::Rng::with_seed(1);
    let noise = Vec::from_iter((0..1 << 23).map(|_| random.f32() - 0.5));
    let after_three_steps = |kernel| -> Result<Vec<f32>> {
        let random =
            |from: usize| LENS.map(|len| device.upload(&noise[from + len % 97..][..len], &[len]).unwrap());
        let zeros = || LENS.map(|len| device.zeros(Layout::new(DType::F32, &[len]).unwrap()).unwrap());
        let (mut params, mut m, mut v, mut step) =
            (random(0), zeros(), zeros(), device.upload(&[0i64], &[])?);
        let mut ratios = device.upload(&[0f32; LENS.len()], &[LENS.len()])?;
        for grads in [1000, 2000, 3000].map(random) {
            let config = LambConfig::deepspeed().lr(0.1).weight_decay(0.01);
            let lamb = Lamb::new(&mut params, &grads, &mut m, &mut v, &mut step)
                .config(&config)
                .trust_ratios(&mut ratios);
            device.run(Call::from(lamb).using(kernel))?;
        }
        let results = params.iter().chain([&ratios]).map(|tensor| device.download::<f32>(tensor));
        Ok(results.collect::<Result<Vec<_>>>()?.concat())
    };
    let (found, expected) = (after_three_steps("lamb/on_chip")?, after_three_steps("lamb/two_pass")?);
    assert_eq!(found.iter().zip(&expected).position(|(a, b)| (a - b).abs() > 1e-6 || a.is_nan()), None);
    Ok(())
}

#[test]
fn a_device_past_the_last_is_an_error() {
    let Some(_) = device("ordinals") else { return };
    let count = kernary_cuda::device_count().unwrap();
    let error = kernary_cuda::open(count).unwrap_err().to_string();
    assert!(error.contains(&format!("the last device is cuda:{}", count - 1)), "{error}");
}
