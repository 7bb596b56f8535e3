//! No copies on the host, and order on a GPU.
#![allow(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use kernary_candle::{CrossEntropy, RmsNorm, Rope, softmax, swiglu_halves};

use crate::support::{on_each_device, values};

const LARGE: usize = 1 << 17;

thread_local! {
    static LARGE_ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
#[allow(unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGE_ALLOCATIONS.set(LARGE_ALLOCATIONS.get() + usize::from(layout.size() >= LARGE));
        System.alloc(layout)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        System.dealloc(pointer, layout);
    }
}

fn large_allocations(work: impl FnOnce() -> Result<Tensor>) -> Result<usize> {
    let before = LARGE_ALLOCATIONS.get();
    work().map(|_| LARGE_ALLOCATIONS.get() - before)
}

#[test]
fn an_op_allocates_its_result_alone() -> Result<()> {
    let whole = Var::ones((513, 130), DType::F32, &Device::Cpu)?;
    let x = whole.narrow(0, 1, 512)?.narrow(1, 1, 128)?;
    // A thread's first call opens its device.
    kernary_candle::synchronize(&Device::Cpu)?;
    assert_eq!(large_allocations(|| RmsNorm::new().forward(&x))?, 1);
    assert_eq!(large_allocations(|| swiglu_halves(&x))?, 1);
    let labels = Tensor::zeros(512, DType::U32, &Device::Cpu)?;
    assert_eq!(large_allocations(|| CrossEntropy::new().forward(&x, &labels))?, 0);
    let heads = whole.narrow(0, 0, 512)?.reshape((1, 4, 128, 130))?.transpose(1, 2)?;
    let table = Tensor::ones((4, 65), DType::F32, &Device::Cpu)?;
    assert_eq!(large_allocations(|| Rope::new(table.clone(), table).forward(&heads))?, 1);
    // No kernel takes a strided last dimension.
    assert_eq!(large_allocations(|| softmax(&x.t()?))?, 2);
    Ok(())
}

/// Ones, which a GPU has yet to compute when this returns.
pub fn late_ones(shape: (usize, usize), device: &Device) -> Result<Tensor> {
    let side = if device.is_cpu() { shape.0.max(shape.1).next_power_of_two() } else { 4096 };
    let mean = Tensor::full(1.0 / side as f32, (side, side), device)?.contiguous()?;
    let ones = (0..8).try_fold(mean.ones_like()?, |ones, _| ones.matmul(&mean))?;
    ones.narrow(0, 0, shape.0)?.narrow(1, 0, shape.1)?.force_contiguous()
}

#[test]
fn an_op_follows_candles_work_and_precedes_it() -> Result<()> {
    on_each_device(|device| {
        // The second round finds its kernel compiled, so the host runs ahead.
        for scale in [2.0, -4.0] {
            let y = RmsNorm::new().eps(0.0).forward(&(late_ones((4, 8), device)? * scale)?)?;
            assert!(values(&(y * scale)?)?.iter().all(|value| (value - f64::abs(scale)).abs() < 1e-5));
        }
        Ok(())
    })
}
