//! Devices, threads, streams and what is left afterwards.

use kernary_core::backend::{DeviceKind, Stream};
use kernary_core::ops::{Embedding, Gemm, RmsNorm};
use kernary_core::policy::Overrides;
use kernary_core::{DType, Error, Layout};
use stand_in_setup::hip;

use crate::{NORMALIZED, PRODUCT, X, assert_close, cards, current_device, framework, live, square, work};

#[test]
#[ignore = "needs g++"]
fn each_device_is_described_and_marked_as_a_stand_in() {
    cards("gfx90a,gfx1201").run(|| {
        assert_eq!(kernary_rocm::device_count().unwrap(), 2);
        for (ordinal, architecture) in ["gfx90a", "gfx1201"].into_iter().enumerate() {
            let info = kernary_rocm::open(ordinal).unwrap().info().clone();
            assert_eq!((info.name, &*info.architecture), (format!("rocm:{ordinal}"), architecture));
            assert_eq!(
                (info.kind, info.memory_bytes, info.handicap),
                (DeviceKind::StandIn, Some(4 << 30), None)
            );
        }
        let error = kernary_rocm::open(2).unwrap_err().to_string();
        assert_eq!(error, "rocm:2 is unavailable: the last device is rocm:1");
    });
}

#[test]
#[ignore = "needs g++"]
fn threads_share_two_devices_and_keep_their_own_current_one() {
    cards("gfx942,gfx1100").run(|| {
        let before = live();
        let devices = [0, 1].map(|ordinal| kernary_rocm::open(ordinal).unwrap());
        std::thread::scope(|scope| {
            for (current, device) in
                [0, 1].into_iter().flat_map(|current| devices.each_ref().map(|d| (current, d)))
            {
                scope.spawn(move || {
                    // SAFETY: HIP checks the ordinal.
                    assert_eq!(unsafe { (framework().hipSetDevice)(current) }, 0);
                    (0..5).try_for_each(|_| work(device)).unwrap();
                    assert_eq!(current_device(), current);
                });
            }
        });
        assert_eq!((hip::live("modules"), hip::live("rocblas handles")), (2, 2));
        drop(devices);
        assert_eq!((live(), hip::refusals()), (before, 0));
    });
}

#[test]
#[ignore = "needs g++"]
fn plans_go_to_the_callers_stream_with_no_allocation_wait_or_load() {
    cards("gfx942").run(|| {
        let (device, framework, mut stream) = (kernary_rocm::open(0).unwrap(), framework(), 0);
        let x = device.upload(&X, &[2, 2]).unwrap();
        let (mut y, mut z) = (device.zeros(square()).unwrap(), device.zeros(square()).unwrap());
        let norm = device.plan(RmsNorm::new(&x, &mut y)).unwrap();
        let product = device.plan(Gemm::new(&y, &x, &mut z)).unwrap();
        assert_eq!(product.kernel(), "gemm/rocblas");
        let mut scratch = device.zeros(Layout::new(DType::U8, &[product.scratch_bytes()]).unwrap()).unwrap();
        device.synchronize().unwrap();

        let slow_calls = || {
            ["hipMalloc", "hipStreamSynchronize", "hipModuleLoadData", "rocblas_initialize"].map(hip::calls)
        };
        let before = slow_calls();
        // SAFETY: the tensors outlive the wait below. The stand-in runs a stream's work only when it is waited for.
        unsafe {
            assert_eq!((framework.hipStreamCreateWithFlags)(&mut stream, 1), 0);
            norm.launch(Stream::Raw(stream), None).unwrap();
            product.launch(Stream::Raw(stream), Some(scratch.view_mut())).unwrap();
            assert_eq!(slow_calls(), before);
            assert_eq!([&y, &z].map(|tensor| device.download::<f32>(tensor).unwrap()), [[0.0; 4]; 2]);
            assert_eq!((framework.hipStreamSynchronize)(stream), 0);
        }
        assert_close(&device.download(&y).unwrap(), NORMALIZED);
        assert_close(&device.download(&z).unwrap(), PRODUCT);
    });
}

#[test]
#[ignore = "needs g++"]
fn rocblas_keeps_no_stream_that_may_be_destroyed() {
    cards("gfx942").run(|| {
        let (device, framework, mut stream) = (kernary_rocm::open(0).unwrap(), framework(), 0);
        let [x, y] = [X, NORMALIZED].map(|values| device.upload(&values, &[2, 2]).unwrap());
        let mut z = device.zeros(square()).unwrap();
        let product = device.plan(Gemm::new(&y, &x, &mut z)).unwrap();
        let mut scratch = device.zeros(Layout::new(DType::U8, &[product.scratch_bytes()]).unwrap()).unwrap();
        device.synchronize().unwrap();
        // SAFETY: the tensors outlive the wait, and the stream is not used after its end.
        unsafe {
            assert_eq!((framework.hipStreamCreateWithFlags)(&mut stream, 1), 0);
            product.launch(Stream::Raw(stream), Some(scratch.view_mut())).unwrap();
            assert_eq!((framework.hipStreamSynchronize)(stream), 0);
            assert_eq!((framework.hipStreamDestroy)(stream), 0);
        }
        // This captures a product, on a stream that ends with the capture.
        work(&device).unwrap();
        device.run(Gemm::new(&y, &x, &mut z)).unwrap();
        assert_close(&device.download(&z).unwrap(), PRODUCT);
        assert_eq!(hip::refusals(), 0);
    });
}

#[test]
#[ignore = "needs g++"]
fn a_fault_is_returned_once_and_by_its_own_device() {
    cards("gfx942").run(|| {
        let [other, device] = [0, 1].map(|ordinal| kernary_rocm::open(ordinal).unwrap());
        let (table, indices) =
            (device.upload(&X, &[2, 2]).unwrap(), device.upload(&[0i32, 7], &[2]).unwrap());
        device.run(Embedding::new(&table, &indices, &mut device.zeros(square()).unwrap())).unwrap();
        other.synchronize().unwrap();
        assert!(matches!(device.synchronize(), Err(Error::Fault(_))));
        work(&device).unwrap();
    });
}

#[test]
#[ignore = "needs g++"]
fn a_second_device_finds_its_kernels_on_disk() {
    let cache = tempfile::tempdir().unwrap();
    cards("gfx942,gfx942,gfx90a").with("KERNARY_CACHE_DIR", cache.path()).run(|| {
        let compiled_by = |ordinal| {
            work(&kernary_rocm::open(ordinal).unwrap()).unwrap();
            hip::calls("hiprtcCompileProgram")
        };
        assert_eq!([0, 1, 2].map(compiled_by), [1, 1, 2]);
    });
}

#[test]
#[ignore = "needs g++"]
fn instances_share_their_modules_unless_their_flags_differ() {
    cards("gfx942").run(|| {
        let loaded_by = |flag: &str| {
            let overrides = Overrides::new().set("rocm", "compiler_flags", [flag]);
            work(&kernary_rocm::open_with(0, &overrides).unwrap()).unwrap();
            hip::calls("hipModuleLoadData")
        };
        assert_eq!(["-O1", "-O1", "-O2", "-O1"].map(loaded_by), [1, 1, 2, 2]);
    });
}
