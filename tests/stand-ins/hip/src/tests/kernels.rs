//! Waves, barriers, guards and limits.

use super::*;
use crate::status::*;

#[test]
#[ignore = "needs g++"]
fn a_sum_over_32_lanes_is_not_a_sum_over_a_wave_of_64() {
    let sum = |lanes| format!("for (int m = 1; m < {lanes}; m *= 2) data[t] += __shfl_xor(data[t], m);");
    for (target, whole_wave) in [("gfx942", 2016.0), ("gfx1100", 496.0)] {
        let gpu = Gpu::new(target);
        assert_eq!(gpu.run(kernel(&sum("warpSize")), 64)[0], whole_wave);
        assert_eq!(gpu.run(kernel(&sum("32")), 64)[0], 496.0);
    }
}

#[test]
#[ignore = "needs g++"]
fn lanes_read_the_lanes_that_hip_says() {
    let gpu = Gpu::new("gfx1100");
    let check = |call: &str, expected: fn(usize) -> usize| {
        let expected: Vec<_> = (0..64).map(|t| expected(t) as f32).collect();
        assert_eq!(gpu.run(kernel(&format!("data[t] = {call};")), 64), expected, "{call}");
    };
    check("__shfl(t, 11, 8)", |t| t / 8 * 8 + 3);
    check("__shfl_up(t, 2)", |t| if t % 32 < 2 { t } else { t - 2 });
    check("__shfl_down(t, 2, 16)", |t| if t % 16 < 14 { t + 2 } else { t });
    check("__builtin_amdgcn_readfirstlane(t)", |t| t / 32 * 32);
    check("__builtin_amdgcn_permlanex16(0, t, 0x76543210, 0xfedcba98, false, false)", |t| t ^ 16);
    // Two groups that have diverged, each complete in itself.
    check("t & 8 ? __shfl_xor(t, 1) : __shfl_xor(t, 2)", |t| t ^ if t & 8 != 0 { 1 } else { 2 });
}

#[test]
#[ignore = "needs g++"]
fn a_missing_barrier_shows_within_two_runs_whichever_thread_writes() {
    let gpu = Gpu::new("gfx942");
    for (writer, threads, barrier) in [
        (0, 128, "__syncthreads()"),
        (127, 128, "__syncthreads()"),
        (0, 64, "__builtin_amdgcn_wave_barrier()"),
    ] {
        let is_right_twice = |barrier| {
            let kernel =
                kernel(&format!("__shared__ float x; if (t == {writer}) x = 5; {barrier}; data[t] = x;"));
            (0..2).flat_map(|_| gpu.run(kernel, threads)).all(|value| value == 5.0)
        };
        assert!(is_right_twice(barrier) && !is_right_twice(""));
    }
}

#[test]
#[ignore = "needs g++"]
fn shared_memory_is_garbage_in_every_block() {
    let gpu = Gpu::new("gfx942");
    let body = "__shared__ float a; extern __shared__ float b[]; \
                data[2 * blockIdx.x] = a, data[2 * blockIdx.x + 1] = b[3]; a = b[3] = 0;";
    let data = gpu.upload(&[0.0; 4]);
    ok(gpu.launch(kernel(body), [2, 1, 16], data));
    assert!(gpu.download(data, 4).iter().all(|value| value.is_nan()));
}

#[test]
#[ignore = "needs g++"]
fn divergence_is_an_error_that_names_the_line() {
    for (body, threads, words) in [
        ("if (t < 64) __syncthreads();", 128, "but thread 64 has returned"),
        ("if (t < 64) __syncthreads();\nelse __syncthreads();", 128, "thread 64 waits at test.cu:2"),
        ("auto wait = [] { __syncthreads(); }; if (t % 2) wait(); else wait();", 64, "a barrier diverges"),
        (
            "if (t < 32) __shfl_xor(t, 32); __syncthreads();",
            64,
            "a wave diverges: thread 0 waits at test.cu:1",
        ),
        ("auto swap = [=] { __shfl_xor(t, 1); }; if (t % 2) swap(); else swap();", 64, "a wave diverges"),
        ("__shfl_xor(t, 32);", 32, "only 32 threads"),
    ] {
        refused(Gpu::new("gfx942").outcome(body, threads), LAUNCH_FAILURE, words);
    }
}

#[test]
#[ignore = "needs g++"]
fn an_endless_loop_is_an_error() {
    for body in
        ["__shared__ volatile int flag; if (t) flag = 1; while (flag != 1);", "for (;;) __syncthreads();"]
    {
        refused(Gpu::with(&[("TIMEOUT_MS", "30")]).outcome(body, 128), LAUNCH_TIMEOUT, "ran for longer");
    }
}

#[test]
#[ignore = "needs g++"]
fn a_stray_access_is_an_error() {
    for (body, words) in [
        ("data[250] = 1;", "just outside the 1000 bytes"),
        ("data[-1] = 1;", "just outside the 1000 bytes"),
        ("data[0] = data[256];", "in block 0 of k, thread 0 touched"),
        ("data[0] = data[-2000];", "touched"),
        ("__shared__ float a[8]; data[0] = a[8];", "touched"),
        ("__shared__ float a[8]; a[-1] = 1;", "outside an array in shared memory"),
        ("extern __shared__ float a[]; a[4] = 1;", "touched"),
    ] {
        refused(Gpu::new("gfx942").outcome(body, 1), ILLEGAL_ADDRESS, words);
    }
}

#[test]
#[ignore = "needs g++"]
fn a_misaligned_vector_is_an_error() {
    let load = |at| format!("struct alignas(16) Four {{ float x[4]; }}; Four four = *(Four*)(data + {at});");
    let gpu = Gpu::new("gfx942");
    ok(gpu.outcome(&load(4), 1));
    refused(gpu.outcome(&load(2), 1), LAUNCH_FAILURE, "misaligned");
}

#[test]
#[ignore = "needs g++"]
fn freed_memory_and_another_devices_are_out_of_reach() {
    for is_freed in [true, false] {
        let gpu = Gpu::new("gfx942");
        ok(hipSetDevice((!is_freed).into()));
        let data = made(|out| hipMalloc(out, 4));
        if is_freed {
            ok(hipFree(data));
        }
        ok(hipSetDevice(0));
        ok(gpu.launch(kernel("float x = data[0];"), [1, 1, 0], data));
        refused(hipStreamSynchronize(gpu.stream), ILLEGAL_ADDRESS, &format!("touched {data:#x}"));
    }
}

#[test]
#[ignore = "needs g++"]
fn launches_are_held_to_hips_limits() {
    let gpu = Gpu::new("gfx942,gfx1100");
    let kernel = kernel("__shared__ float a[256]; a[t] = 0;");
    for (shape, status, words) in [
        ([0, 64, 0], INVALID_VALUE, "no threads"),
        ([1, 1025, 0], INVALID_CONFIGURATION, "over 1024"),
        ([1, 257, 0], LAUNCH_FAILURE, "bounded to 256"),
        ([1 << 24, 256, 0], INVALID_CONFIGURATION, "2³² threads"),
        ([1, 64, 64513], INVALID_VALUE, "65537 bytes of shared memory"),
    ] {
        refused(gpu.launch(kernel, shape, 0), status, words);
    }
    ok(gpu.launch(kernel, [1, 256, 64512], 0));
    ok(hipStreamSynchronize(gpu.stream));

    let (params, bytes) = ([0usize; 2], 16usize);
    let extra = [1, params.as_ptr() as usize, 2, &raw const bytes as usize, 3];
    let status =
        unsafe { hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ptr::null(), extra.as_ptr()) };
    refused(status, INVALID_VALUE, "takes 8 bytes of parameters, not 16");

    let code = compile(&source("")).unwrap();
    ok(hipSetDevice(1));
    refused(gpu.launch(kernel, [1, 1, 0], 0), INVALID_HANDLE, "on device 0, but 1 is current");
    refused(unsafe { hipModuleLoadData(Some(&mut 0), code.as_ptr()) }, NO_BINARY_FOR_GPU, "is for gfx942");
}

#[test]
#[ignore = "needs g++"]
fn what_the_target_lacks_does_not_compile() {
    let large = source("__shared__ float a[20000]; a[t] = 0;");
    let gpu = Gpu::new("gfx950");
    assert!(compile(&large).is_ok());
    drop(gpu);
    let _gpu = Gpu::new("gfx1100");
    assert!(compile(&large).unwrap_err().contains("80000 bytes of shared memory"));
    let log = compile(&source("__builtin_amdgcn_mfma_f32_16x16x4f32();")).unwrap_err();
    assert!(log.contains("test.cu:1") && log.contains("not declared"), "{log}");
}
