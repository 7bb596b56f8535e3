//! The CPU backend of kernary.
//!
//! Kernels use AVX2 where the processor has it, and otherwise portable code that the compiler maps to the
//! target's own SIMD. Large problems run on the current rayon pool, so
//! `RAYON_NUM_THREADS` or `ThreadPool::install` sets the number of threads; small ones stay on the calling
//! thread. Results are bit-identical for any number of threads.
//!
//! ```
//! use kernary_core::ops::RmsNorm;
//!
//! let cpu = kernary_cpu::open()?;
//! let x = cpu.upload(&[2.0f32, -2.0], &[1, 2])?;
//! let mut y = cpu.zeros(x.layout())?;
//! cpu.run(RmsNorm::new(&x, &mut y).eps(0.0))?;
//! assert_eq!(cpu.download::<f32>(&y)?, [1.0, -1.0]);
//! # Ok::<(), kernary_core::Error>(())
//! ```

mod blocks;
mod column_sums;
mod device;
mod kernels;
mod memory;
mod operands;
mod parallel;
mod simd;

use kernary_core::{Device, Result, Target};

use crate::device::Cpu;
use crate::simd::Isa;

const NAME: &str = "cpu";

/// Opens the CPU as a device named `cpu`.
pub fn open() -> Result<Device> {
    Ok(Device::new(Cpu::new(Isa::best())))
}

/// As [`open`], with the kernels that a processor without AVX2 would run. Dense matrix products still pick
/// their own instructions.
pub fn open_portable() -> Result<Device> {
    Ok(Device::new(Cpu::new(Isa::PORTABLE)))
}

/// The CPU's kernels, for capability queries. They accept the same calls on every processor.
pub fn target() -> Target {
    device::target(Isa::PORTABLE, &Default::default())
}
