//! A device that grants only so many more allocations.

use std::sync::{Arc, Mutex};

use kernary::backend::{Accelerator, Allocation, DeviceInfo, Mem};
use kernary::{Device, Error, Fault, Result, Target};

use super::Shortage;
use crate::runner::Fallible;

#[derive(Default)]
pub struct Ration {
    /// What each attempt gets.
    allowed: usize,
    /// What the present one has left, or `None` for no limit.
    left: Arc<Mutex<Option<usize>>>,
}

impl Ration {
    pub fn apply_to(&self, device: Device) -> Device {
        Device::new(Rationed { device, left: Arc::clone(&self.left) })
    }

    fn allow(&mut self, allowed: usize) {
        self.allowed = allowed;
        *self.left.lock().unwrap() = Some(allowed);
    }
}

impl Shortage for Ration {
    fn begin(&mut self) -> Fallible<()> {
        self.allow(0);
        Ok(())
    }

    fn ease(&mut self) {
        self.allow(self.allowed + 1);
    }
}

struct Rationed {
    device: Device,
    left: Arc<Mutex<Option<usize>>>,
}

// SAFETY: the memory, the queue and the kernels are all those of `device`.
unsafe impl Accelerator for Rationed {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn target(&self) -> &Target {
        self.device.target()
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        if let Some(left) = &mut *self.left.lock().unwrap() {
            *left = left.checked_sub(1).ok_or_else(|| Error::out_of_memory(self.device.name(), bytes))?;
        }
        self.device.accelerator().alloc(bytes)
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.device.accelerator().write(dst, src) }
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.device.accelerator().read(src, dst) }
    }

    fn synchronize(&self) -> Result<()> {
        self.device.accelerator().synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.device.accelerator().take_fault()
    }
}
