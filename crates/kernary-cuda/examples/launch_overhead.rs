//! Measures the host time that a cached call costs beyond the driver's own launch.
#![allow(unsafe_code, reason = "the baseline calls the driver directly")]

use std::error::Error;
use std::ptr;
use std::time::Instant;

use cudarc::driver::{result, sys};
use kernary_core::ops::RmsNorm;

const BUDGET_US: f64 = 3.0;
/// Few enough that the driver's queue never fills, so that no launch waits for the device.
const CALLS: u32 = 200;
const ROUNDS: usize = 201;
const EMPTY_KERNEL: &std::ffi::CStr =
    c".version 7.0 .target sm_70 .address_size 64 .visible .entry empty(.param .align 8 .b8 p[120]) { ret; }";

type Outcome<T> = Result<T, Box<dyn Error>>;

fn median_us(mut call: impl FnMut() -> Outcome<()>, wait: impl Fn() -> Outcome<()>) -> Outcome<f64> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        rounds.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS));
        wait()?;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn driver_us() -> Outcome<f64> {
    // SAFETY: the kernel does nothing, its argument has the declared size, and the handles are never freed.
    unsafe {
        result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)?;
        let module = result::module::load_data(EMPTY_KERNEL.as_ptr().cast())?;
        let function = result::module::get_function(module, c"empty".into())?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        let mut params = [0u64; 15];
        let mut arguments = [params.as_mut_ptr().cast()];
        let mut launch = || {
            sys::cuLaunchKernel(
                function,
                8,
                1,
                1,
                256,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        median_us(|| Ok(launch().result()?), || Ok(result::stream::synchronize(stream)?))
    }
}

fn main() -> Outcome<()> {
    let device = kernary_cuda::open(0)?;
    let (x, weight) =
        (device.upload(&vec![1.0f32; 8 * 4096], &[8, 4096])?, device.upload(&[1.0f32; 4096], &[4096])?);
    let mut y = device.zeros(x.layout())?;
    let run = || Ok(device.run(RmsNorm::new(&x, &mut y).weight(&weight).eps(1e-5))?);
    let (ours, driver) = (median_us(run, || Ok(device.synchronize()?))?, driver_us()?);
    println!(
        "{device}: a cached rms_norm takes {ours:.2} µs of host time, the driver's launch {driver:.2} µs"
    );
    if ours - driver > BUDGET_US {
        return Err(format!("the difference is over the budget of {BUDGET_US} µs").into());
    }
    Ok(())
}
