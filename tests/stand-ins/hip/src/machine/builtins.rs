//! The variables and functions that builtins.h leaves undefined.

use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::block::{Meeting, Purpose, Site};
use super::fiber;
use super::matrix::Product;
use crate::float::flushed;

/// A `dim3` that kernels read.
#[repr(C)]
pub(super) struct Variable([AtomicU32; 3]);

pub(super) static THREAD_INDEX: Variable = Variable::new();
pub(super) static BLOCK_INDEX: Variable = Variable::new();
pub(super) static BLOCK_DIM: Variable = Variable::new();
pub(super) static GRID_DIM: Variable = Variable::new();
pub(super) static LANE: AtomicU32 = AtomicU32::new(0);

impl Variable {
    const fn new() -> Self {
        Self([const { AtomicU32::new(0) }; 3])
    }

    pub fn set(&self, values: [u32; 3]) {
        self.0.iter().zip(values).for_each(|(member, value)| member.store(value, Relaxed));
    }
}

pub(crate) fn address_of(name: &str) -> Option<usize> {
    let address: *const () = match name {
        "threadIdx" => (&raw const THREAD_INDEX).cast(),
        "blockIdx" => (&raw const BLOCK_INDEX).cast(),
        "blockDim" => (&raw const BLOCK_DIM).cast(),
        "gridDim" => (&raw const GRID_DIM).cast(),
        "__stand_in_lane" => (&raw const LANE).cast(),
        "__stand_in_barrier" => barrier as _,
        "__stand_in_wave_barrier" => wave_barrier as _,
        "__stand_in_read_lane" => read_lane as _,
        "__stand_in_read_first_lane" => read_first_lane as _,
        "__stand_in_multiply" => multiply as _,
        "__stand_in_exp2" => exp2 as _,
        "__stand_in_reciprocal" => reciprocal as _,
        "__stand_in_permute_bytes" => permute_bytes as _,
        _ => in_the_c_library(name).cast(),
    };
    (!address.is_null()).then_some(address as usize)
}

/// Mathematical functions, and `memcpy` and its like.
fn in_the_c_library(name: &str) -> *const c_void {
    // SAFETY: the C library has no preconditions for loading.
    static LIBM: LazyLock<usize> =
        LazyLock::new(|| unsafe { libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW) } as usize);
    let name = CString::new(name).unwrap_or_default();
    // SAFETY: the library is never closed. Null, if it did not open, means the whole process.
    unsafe { libc::dlsym(*LIBM as _, name.as_ptr()) }
}

/// What a function leaves where its frame pointer points.
#[repr(C)]
struct Frame {
    caller: *const Frame,
    return_address: u64,
}

/// # Safety
/// This must be called on a fiber, with its innermost frame of kernel code. So must its callers below.
unsafe fn meet(place: *const c_char, mut frame: *const Frame, purpose: Purpose) -> u32 {
    let mut callers = 0u64;
    // SAFETY: kernels keep frame pointers, and a fiber starts with a null one.
    unsafe {
        while let Some(Frame { caller, return_address }) = frame.as_ref() {
            callers = (callers.rotate_left(23) ^ return_address).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            frame = *caller;
        }
        fiber::suspend(&Meeting { site: Site { place, callers }, purpose })
    }
}

unsafe extern "C" fn barrier(place: *const c_char, frame: *const Frame) {
    // SAFETY: only builtins.h calls this.
    unsafe { meet(place, frame, Purpose::Barrier) };
}

unsafe extern "C" fn wave_barrier(place: *const c_char, frame: *const Frame) {
    // SAFETY: only builtins.h calls this.
    unsafe { meet(place, frame, Purpose::WaveBarrier) };
}

unsafe extern "C" fn read_lane(place: *const c_char, frame: *const Frame, own: u32, lane: u32) -> u32 {
    // SAFETY: only builtins.h calls this.
    unsafe { meet(place, frame, Purpose::ReadLane { own, lane }) }
}

unsafe extern "C" fn read_first_lane(place: *const c_char, frame: *const Frame, own: u32) -> u32 {
    // SAFETY: only builtins.h calls this.
    unsafe { meet(place, frame, Purpose::ReadFirstLane { own }) }
}

unsafe extern "C" fn multiply(place: *const c_char, frame: *const Frame, product: *const Product) {
    // SAFETY: only builtins.h calls this.
    unsafe { meet(place, frame, Purpose::Multiply(product)) };
}

/// `v_exp_f32`, which has no subnormal results.
extern "C" fn exp2(x: f32) -> f32 {
    flushed(x.exp2())
}

/// `v_rcp_f32`, which has no subnormal arguments or results.
extern "C" fn reciprocal(x: f32) -> f32 {
    flushed(flushed(x).recip())
}

/// `v_perm_b32`: each byte of `selector` picks one of the eight, a sign of one of their halves, 0 or 255.
extern "C" fn permute_bytes(high: u32, low: u32, selector: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(selector.to_le_bytes().map(|pick| match usize::from(pick) {
        pick @ 0..8 => bytes[pick],
        pick @ 8..12 => (bytes[2 * (pick - 8) + 1] >> 7) * 0xff,
        12 => 0,
        _ => 0xff,
    }))
}
