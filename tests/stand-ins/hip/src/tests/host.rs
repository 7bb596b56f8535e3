//! Streams, memory and settings. None of these compiles a kernel.

use super::*;
use crate::api::control::*;
use crate::status::*;

fn pinned_word() -> *mut i32 {
    let word = made(|out| hipHostMalloc(out, 4, 0)) as *mut i32;
    unsafe { word.write(0) };
    word
}

#[test]
fn work_waits_for_a_wait_on_its_own_stream() {
    let gpu = Gpu::new("gfx942");
    let (word, event) = (pinned_word(), made(|out| hipEventCreate(out)));
    ok(hipMemsetD32Async(word as _, 1, 1, gpu.stream));
    ok(hipEventRecord(event, gpu.stream));
    ok(hipMemsetD32Async(word as _, 2, 1, gpu.stream));
    ok(hipStreamSynchronize(0));
    assert_eq!(unsafe { word.read() }, 0);
    refused(hipEventElapsedTime(Some(&mut 0.0), event, event), NOT_READY, "waited");
    ok(hipEventSynchronize(event));
    assert_eq!(unsafe { word.read() }, 1);
    ok(hipStreamSynchronize(gpu.stream));
    assert_eq!(unsafe { word.read() }, 2);
}

#[test]
fn a_copy_to_pinned_memory_is_queued() {
    let gpu = Gpu::new("gfx942");
    let word = pinned_word();
    ok(unsafe { hipMemcpyDtoHAsync(word as _, gpu.upload(&[1.0]), 4, gpu.stream) });
    assert_eq!(unsafe { word.read() }, 0);
    ok(hipDeviceSynchronize());
    assert_eq!(unsafe { word.read() }, 1f32.to_bits() as i32);
}

#[test]
fn the_null_stream_follows_blocking_streams_alone() {
    let gpu = Gpu::new("gfx942");
    for (stream, expected) in [(gpu.stream, 1.0), (made(|out| hipStreamCreate(out)), 0.0)] {
        let (data, mut found) = (gpu.upload(&[1.0]), f32::NAN);
        ok(hipMemsetD8Async(data, 0, 4, stream));
        ok(unsafe { hipMemcpy(&raw mut found as _, data, 4, 2) });
        assert_eq!(found, expected);
    }
}

#[test]
fn a_graph_runs_only_when_launched_and_a_wait_spoils_its_capture() {
    let gpu = Gpu::new("gfx942");
    let data = gpu.upload(&[1.0]);
    ok(hipStreamBeginCapture(gpu.stream, 1));
    ok(hipMemsetD8Async(data, 0, 4, gpu.stream));
    let graph = made(|out| hipStreamEndCapture(gpu.stream, out));
    assert_eq!(gpu.download(data, 1), [1.0]);
    ok(hipGraphLaunch(made(|out| hipGraphInstantiate(out, graph, 0, 0, 0)), gpu.stream));
    assert_eq!(gpu.download(data, 1), [0.0]);

    for forbidden in [|| hipMalloc(Some(&mut 0), 4), || hipStreamSynchronize(0)] {
        ok(hipStreamBeginCapture(gpu.stream, 1));
        refused(forbidden(), CAPTURE_UNSUPPORTED, "during a capture");
        refused(hipStreamEndCapture(gpu.stream, Some(&mut 0)), CAPTURE_INVALIDATED, "spoiled");
    }
}

#[test]
fn memory_is_garbage_at_first_limited_and_checked() {
    let gpu = Gpu::with(&[("MEMORY_MIB", "1")]);
    let data = made(|out| hipMalloc(out, 1000));
    assert!(gpu.download(data, 250).iter().all(|value| value.is_nan()));
    refused(hipMalloc(Some(&mut 0), 1 << 20), OUT_OF_MEMORY, "out of memory");
    refused(hipMemsetD8Async(data + 1, 0, 1000, gpu.stream), INVALID_VALUE, "not in an allocation");
    refused(hipHostFree(data), INVALID_VALUE, "belongs to");
    ok(hipFree(data));
    refused(hipFree(data), INVALID_VALUE, "not a live allocation");
    assert_eq!(kernary_stand_in_refusals(), 4);
}

#[test]
fn freeing_on_another_stream_loses_the_device() {
    let gpu = Gpu::new("gfx942");
    let data = made(|out| hipMallocAsync(out, 4, gpu.stream));
    ok(hipMemsetD8Async(data, 0, 4, gpu.stream));
    ok(hipFreeAsync(data, 0));
    ok(hipStreamSynchronize(0));
    refused(hipStreamSynchronize(gpu.stream), ILLEGAL_ADDRESS, "not in an allocation");
    refused(hipStreamSynchronize(0), ILLEGAL_ADDRESS, "not in an allocation");
    ok(hipSetDevice(1));
    ok(hipDeviceSynchronize());
}

#[test]
fn handles_are_counted_and_stale_ones_refused() {
    let gpu = Gpu::new("gfx942");
    let live = || unsafe { kernary_stand_in_live(c"streams".as_ptr()) };
    assert_eq!(live(), 1);
    ok(hipStreamDestroy(gpu.stream));
    assert_eq!(live(), 0);
    refused(hipStreamSynchronize(gpu.stream), INVALID_HANDLE, "not a live Stream");
}

#[test]
fn an_injected_failure_hits_one_call() {
    let _gpu = Gpu::with(&[("FAIL", "hipInit:2:999")]);
    assert_eq!([hipInit(0), hipInit(0), hipInit(0)], [0, 999, 0]);
    unsafe { kernary_stand_in_fail(c"hipInit".as_ptr(), 2, 3) };
    assert_eq!([hipInit(0), hipInit(0), hipInit(0)], [0, 3, 0]);
    assert_eq!([hipGetLastError(), hipGetLastError()], [3, 0]);
    assert_eq!((unsafe { kernary_stand_in_calls(c"hipInit".as_ptr()) }, kernary_stand_in_refusals()), (6, 0));
}

#[test]
fn the_variables_choose_devices_and_release() {
    let gpu = Gpu::with(&[("TARGET", "gfx950,gfx1100"), ("VERSION", "6.1")]);
    assert_eq!([0, 1].map(|device| made(|out| hipDeviceGetAttribute(out, 87, device))), [64, 32]);
    assert_eq!(made(|out| hipRuntimeGetVersion(out)) / 100_000, 601);
    refused(hipMallocAsync(Some(&mut 0), 4, 0), NOT_SUPPORTED, "no memory pools");
    assert!(compile("").is_err() && text_of(5).contains("would crash"));
    drop(gpu);
    for (target, status, words) in
        [("none", NO_DEVICE, "no ROCm"), ("sm_90", INVALID_VALUE, "HIP_STAND_IN_TARGET")]
    {
        let _turn = Gpu::restart(&[("TARGET", target)]);
        refused(hipInit(0), status, words);
    }
}
