//! Addresses with nothing behind them, and which card may reach which pool.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::context::Context;
use crate::{NOT_SUPPORTED, SUCCESS};

/// The addresses of each device's pool start at a multiple of this.
const POOL_SPAN: u64 = 1 << 44;

/// By pool, and then by the device that may reach it.
static ACCESS: [[AtomicBool; 2]; 2] = [const { [const { AtomicBool::new(false) }; 2] }; 2];

pub(crate) fn can_reach(device: usize, address: u64) -> bool {
    let owner = (address / POOL_SPAN) as usize;
    owner == device || ACCESS[owner][device].load(Ordering::Relaxed)
}

always!(SUCCESS => cuMemFreeAsync cuMemFreeHost cuMemsetD8Async cuMemsetD32Async);
always!(SUCCESS => cuMemcpyHtoDAsync_v2 cuPointerGetAttributes);
always!(NOT_SUPPORTED => cuMemAlloc_v2 cuMemFree_v2 cuMemcpyDtoHAsync_v2);

export! {
    fn cuDeviceTotalMem_v2(bytes: &mut usize, _: c_int) { *bytes = 80 << 30 }
    fn cuMemAllocAsync(address: &mut u64, bytes: u64, stream: Context) {
        static USED: AtomicU64 = AtomicU64::new(512);
        let pool = u64::from(Context::of(stream).device) * POOL_SPAN;
        *address = pool + USED.fetch_add(bytes.next_multiple_of(512), Ordering::Relaxed)
    }
    fn cuMemHostAlloc(memory: &mut *mut u64, bytes: usize, _: c_uint) {
        *memory = vec![0; bytes.div_ceil(8)].leak().as_mut_ptr()
    }
    fn cuMemHostGetDevicePointer_v2(address: &mut usize, memory: usize, _: c_uint) { *address = memory }

    fn cuDeviceCanAccessPeer(can: &mut c_int, device: c_int, peer: c_int) { *can = (device != peer).into() }
    fn cuDeviceGetMemPool(pool: &mut usize, device: c_int) { *pool = device as usize }
    fn cuMemPoolSetAccess(pool: usize, access: &[c_int; 3], count: usize) {
        const ON_A_DEVICE: c_int = 1;
        const READ_AND_WRITE: c_int = 3;
        let (&[ON_A_DEVICE, device, READ_AND_WRITE], 1) = (access, count) else { return NOT_SUPPORTED };
        ACCESS[pool][device as usize].store(true, Ordering::Relaxed)
    }
}
