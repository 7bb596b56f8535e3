//! A backend in the CPU's memory whose kernels are closures.

use kernary_core::backend::{
    Accelerator, Allocation, Choice, DeviceInfo, Frame, Kernel, KernelDef, Mem, OpDef, Problem,
};
use kernary_core::{Device, Fault, Result, Target, Tensor};

use crate::array::byte_layout;

pub(super) const SCRATCH_BYTES: usize = 16;

struct StandIn {
    cpu: Device,
    info: DeviceInfo,
    target: Target,
}

struct Buffer(Tensor);

struct Closure<F>(Problem, F);

pub(super) fn device(cpu: &Device, kernels: Vec<KernelDef>) -> Device {
    let info = DeviceInfo::new("stand-in", "closures", "host");
    Device::new(StandIn { cpu: cpu.clone(), info, target: Target::new("stand-in", kernels) })
}

/// A kernel that accepts everything.
pub(super) fn kernel(
    op: &'static OpDef,
    launch: impl Fn(&Problem, &Frame<'_>) -> Result<()> + Clone + Send + Sync + 'static,
) -> KernelDef {
    KernelDef::new(op.name(), op, op.slots(), move |problem| {
        let kernel = Closure(problem.clone(), launch.clone());
        Ok(Choice::new(|| Ok(kernel)))
    })
}

/// # Safety
/// `len` bytes at `mem` must be live, and not otherwise in use while the slice is.
pub(super) unsafe fn bytes<'a>(mem: Mem, len: usize) -> &'a mut [u8] {
    // SAFETY: the CPU's handles are addresses, and the caller vouches for the rest.
    if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(mem.address() as *mut u8, len) } }
}

impl<F: Fn(&Problem, &Frame<'_>) -> Result<()> + Send + Sync + 'static> Kernel for Closure<F> {
    fn scratch_bytes(&self) -> usize {
        SCRATCH_BYTES
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        self.1(&self.0, frame)
    }
}

impl Allocation for Buffer {
    fn handle(&self) -> u64 {
        self.0.view().address()
    }
}

// SAFETY: work is done at once on the calling thread. Kernels that are broken on purpose stray only into
// guard bytes, which every allocation here has after it as well.
unsafe impl Accelerator for StandIn {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Buffer(self.cpu.zeros(byte_layout(bytes + crate::arena::GUARD)?)?)))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `dst`.
        unsafe { bytes(dst, src.len()) }.copy_from_slice(src);
        Ok(())
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `src`.
        dst.copy_from_slice(unsafe { bytes(src, dst.len()) });
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Option<Fault> {
        None
    }
}
