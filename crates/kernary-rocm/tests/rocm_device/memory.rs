//! Tensors come and go without HIP's pool, and without a wait.

use kernary_core::ops::{Fill, RmsNorm};
use kernary_core::{DType, Device, Layout, Result, Tensor};
use stand_in_setup::hip;

use crate::{NORMALIZED, X, assert_close, cards, square};

const MIB: usize = 1 << 20;

fn bytes(device: &Device, len: usize) -> Result<Tensor> {
    device.zeros(Layout::new(DType::U8, &[len])?)
}

#[test]
#[ignore = "needs g++"]
fn a_radeon_reuses_memory_in_the_order_of_the_queue_with_no_wait() {
    cards("gfx1100").run(|| {
        let device = kernary_rocm::open(0).unwrap();
        let (x, mut y) = (device.upload(&X, &[2, 2]).unwrap(), device.zeros(square()).unwrap());
        device.run(RmsNorm::new(&x, &mut y)).unwrap();
        let slow_calls = || ["hipMalloc", "hipFree", "hipStreamSynchronize"].map(hip::calls);
        let (before, address) = (slow_calls(), x.view().address());
        drop(x);
        for _ in 0..10 {
            device.run(Fill::new(&mut device.zeros(square()).unwrap(), 7.0)).unwrap();
        }
        let last = device.zeros(square()).unwrap();
        assert_eq!((slow_calls(), last.view().address()), (before, address));
        assert_close(&device.download(&y).unwrap(), NORMALIZED);
        assert_eq!(device.download::<f32>(&last).unwrap(), [0.0; 4]);
    });
}

#[test]
#[ignore = "needs g++"]
fn idle_memory_is_bounded_and_is_given_back() {
    cards("gfx942").with("HIP_STAND_IN_MEMORY_MIB", "16").run(|| {
        let device = kernary_rocm::open(0).unwrap();
        // Each is too large for the blocks before it.
        for len in (0..40).map(|step| MIB / 2 + step) {
            drop(bytes(&device, len).unwrap());
            assert!(hip::live("allocations") <= 4);
        }
        drop(bytes(&device, MIB).unwrap());
        assert_ne!(hip::live("allocations"), 0);
        let everything = bytes(&device, 16 * MIB).unwrap();
        drop(everything);
        drop(bytes(&device, 100).unwrap());
        device.synchronize().unwrap();
        assert_eq!(hip::live("allocations"), 0);
    });
}
