//! A device's scratch gives way when memory runs out. The backend here only counts bytes.
#![allow(unsafe_code, reason = "the trait is unsafe")]

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use kernary_core::backend::{Accelerator, Allocation, Choice, DeviceInfo, Frame, Kernel, KernelDef, Mem};
use kernary_core::ops::{Fill, fill};
use kernary_core::{DType, Device, Error, Fault, Layout, Result, Target};

const CAPACITY: usize = 1000;
const SCRATCH: usize = 600;
static USED: AtomicUsize = AtomicUsize::new(0);

struct Counted(usize);

impl Allocation for Counted {
    fn handle(&self) -> u64 {
        0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        USED.fetch_sub(self.0, SeqCst);
    }
}

struct WantsScratch;

impl Kernel for WantsScratch {
    fn scratch_bytes(&self) -> usize {
        SCRATCH
    }

    unsafe fn launch(&self, _: &Frame<'_>) -> Result<()> {
        Ok(())
    }
}

struct Small(DeviceInfo, Target);

// SAFETY: nothing here touches memory.
unsafe impl Accelerator for Small {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn target(&self) -> &Target {
        &self.1
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let (used, counted) = (USED.fetch_add(bytes, SeqCst) + bytes, Counted(bytes));
        if used > CAPACITY { Err(Error::out_of_memory("small", bytes)) } else { Ok(Box::new(counted)) }
    }

    unsafe fn write(&self, _: Mem, _: &[u8]) -> Result<()> {
        unreachable!("the test moves no data")
    }

    unsafe fn read(&self, _: Mem, _: &mut [u8]) -> Result<()> {
        unreachable!("the test moves no data")
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Option<Fault> {
        None
    }
}

#[test]
fn idle_scratch_makes_room_for_a_tensor_and_a_run_without_room_is_an_error() {
    let kernel =
        KernelDef::new("fill/idle", &fill::OP, &[fill::DST], |_| Ok(Choice::new(|| Ok(WantsScratch))));
    let device = Device::new(Small(DeviceInfo::new("small", "", ""), Target::new("small", vec![kernel])));
    let mut x = device.zeros(Layout::new(DType::F32, &[]).unwrap()).unwrap();
    device.run(Fill::new(&mut x, 0.0)).unwrap();
    assert_eq!(USED.load(SeqCst), 4 + SCRATCH);

    let large = device.zeros(Layout::new(DType::U8, &[700]).unwrap()).unwrap();
    assert!(matches!(device.run(Fill::new(&mut x, 0.0)), Err(Error::OutOfMemory { bytes: SCRATCH, .. })));
    drop(large);
    device.run(Fill::new(&mut x, 0.0)).unwrap();
}
