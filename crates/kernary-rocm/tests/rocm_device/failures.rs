//! A failure of any call is an error, and costs neither the device nor a leak.

use std::ffi::c_int;

use kernary_core::{Error, Result};
use stand_in_setup::hip;

use crate::{cards, current_device, framework, live, square, work};

/// A status that no library treats specially.
const UNKNOWN: c_int = 999;
const OUT_OF_MEMORY: c_int = 2;

/// Runs `trial` once for each call of `function` that it makes, failing that call, and gives `judge` the outcome.
///
/// Each trial has a new device, which must then be able to do the work.
fn fail_each_call(function: &str, judge: impl Fn(Result<()>)) {
    // Later devices find the kernel loaded, and so make fewer calls.
    work(&kernary_rocm::open(1).unwrap()).unwrap();
    let (device, before) = (kernary_rocm::open(1).unwrap(), hip::calls(function));
    work(&device).unwrap();
    let calls = hip::calls(function) - before;
    assert!(calls > 0, "{function} is not called");
    for nth in 1..=calls {
        println!("failing call {nth} of {function}");
        let device = kernary_rocm::open(1).unwrap();
        hip::fail(function, nth, UNKNOWN);
        judge(work(&device));
        // SAFETY: this takes no arguments.
        assert_eq!(unsafe { (framework().hipGetLastError)() }, 0, "the error was left for another library");
        work(&device).unwrap();
    }
}

fn assert_is_injected(outcome: Result<()>, call: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(&format!("{call} failed: an injected failure")), "{message}");
}

/// Fails the next call for want of memory, and the second attempt that follows.
fn exhaust(function: &str) {
    (1..=2).for_each(|nth| hip::fail(function, nth, OUT_OF_MEMORY));
}

/// Checks that `body` leaves no object, no misuse and no other current device behind.
fn leaves_nothing(body: impl FnOnce()) {
    let before = live();
    body();
    assert_eq!((live(), hip::refusals(), current_device()), (before, 0, 0));
}

#[test]
#[ignore = "needs g++"]
fn a_failure_during_work_is_returned() {
    let functions = "hipMalloc hipMemsetD8Async hipMemcpyHtoDAsync hipMemcpyDtoHAsync hipStreamSynchronize \
        hipModuleGetFunction hipModuleLaunchKernel \
        hipEventCreate hipEventRecord hipEventSynchronize hipEventElapsedTime \
        hipStreamCreateWithFlags hipStreamBeginCapture hipStreamEndCapture hipGraphInstantiate hipGraphLaunch \
        rocblas_create_handle rocblas_set_atomics_mode rocblas_set_workspace rocblas_gemm_ex";
    cards("gfx942").run(|| {
        for function in functions.split_whitespace() {
            leaves_nothing(|| fail_each_call(function, |outcome| assert_is_injected(outcome, function)));
        }
        // Only its first call: rocBLAS cannot fail the second, which goes back to the null stream.
        leaves_nothing(|| {
            let device = kernary_rocm::open(1).unwrap();
            hip::fail("rocblas_set_stream", 1, UNKNOWN);
            assert_is_injected(work(&device), "rocblas_set_stream");
            work(&device).unwrap();
        });
    });
}

#[test]
#[ignore = "needs g++"]
fn a_failure_to_compile_or_load_is_returned_and_is_not_remembered() {
    let compiling = ["hiprtcCreateProgram", "hiprtcCompileProgram", "hiprtcGetCodeSize", "hiprtcGetCode"];
    // No folder can be made there, so every attempt compiles until one has loaded the kernel.
    cards("gfx942").with("KERNARY_CACHE_DIR", "/dev/null").run(|| {
        leaves_nothing(|| {
            let device = kernary_rocm::open(1).unwrap();
            for function in compiling {
                hip::fail(function, 1, UNKNOWN);
                assert_is_injected(work(&device), "hipRTC");
            }
            hip::fail("hipModuleLoadData", 1, UNKNOWN);
            assert_is_injected(work(&device), "hipModuleLoadData");
            exhaust("hipModuleLoadData");
            assert!(matches!(work(&device), Err(Error::OutOfMemory { .. })));
            work(&device).unwrap();
        });
    });
}

#[test]
#[ignore = "needs g++"]
fn a_failure_to_release_costs_only_that_object() {
    cards("gfx942").run(|| {
        for function in
            ["hipFree", "hipEventDestroy", "hipStreamDestroy", "hipGraphDestroy", "hipGraphExecDestroy"]
        {
            fail_each_call(function, |outcome| outcome.unwrap());
        }
        assert_eq!(hip::refusals(), 0);
    });
}

#[test]
#[ignore = "needs g++"]
fn no_work_goes_to_the_wrong_device_when_the_right_one_cannot_be_entered() {
    cards("gfx942").run(|| {
        for function in ["hipGetDevice", "hipSetDevice"] {
            fail_each_call(function, |outcome| {
                // Destructors enter the device too, and have nobody to tell.
                if outcome.is_err() {
                    assert_is_injected(outcome, function);
                }
                // SAFETY: HIP checks the ordinal.
                assert_eq!(unsafe { (framework().hipSetDevice)(0) }, 0);
            });
        }
        assert_eq!(hip::refusals(), 0);
    });
}

#[test]
#[ignore = "needs g++"]
fn a_failure_to_open_is_returned_and_is_not_remembered() {
    let functions = "hipInit hipGetDeviceCount hipGetDevice hipStreamCreateWithFlags hipHostMalloc \
        hipHostGetDevicePointer hipDeviceGetAttribute hipGetDevicePropertiesR0600 hipDeviceGetName hipDeviceTotalMem";
    cards("gfx942").run(|| {
        for function in functions.split_whitespace() {
            let (before, device) = (hip::calls(function), kernary_rocm::open(1).unwrap());
            let calls = hip::calls(function) - before;
            assert!(calls > 0, "{function} is not called");
            for nth in 1..=calls {
                hip::fail(function, nth, UNKNOWN);
                let call = function.trim_end_matches("R0600");
                leaves_nothing(|| assert_is_injected(kernary_rocm::open(1).map(drop), call));
            }
            work(&device).unwrap();
        }
    });
}

#[test]
#[ignore = "needs g++"]
fn exhausted_memory_is_its_own_error() {
    cards("gfx942").run(|| {
        let device = kernary_rocm::open(0).unwrap();
        exhaust("hipMalloc");
        assert!(matches!(device.zeros(square()), Err(Error::OutOfMemory { bytes: 16, .. })));
        work(&device).unwrap();
    });
}
