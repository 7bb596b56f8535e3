//! Fused training and inference kernels, on a device picked at run time.
//!
//! ```
//! use kernary::ops::RmsNorm;
//!
//! let dev = kernary::best()?;
//! let x = dev.upload(&[2.0f32, -2.0, 2.0, -2.0], &[1, 4])?;
//! let mut y = dev.zeros(x.layout())?;
//! dev.run(RmsNorm::new(&x, &mut y))?;
//! assert!((dev.download::<f32>(&y)?[1] + 1.0).abs() < 1e-6);
//! # Ok::<(), kernary::Error>(())
//! ```
//!
//! - [`best`], [`open`] and [`probe`] find a [`Device`], which holds [`Tensor`]s and runs calls in order.
//! - [`ops`] has a builder for each call, and an example of each.
//! - [`formula`] makes a fused kernel of your own mathematics, and a [`Program`] makes one op of several calls.
//! - [`optim`] has optimizers that own their state, and [`Fp6Weight`] is a weight in six bits.
//! - [`checkpoint`] quantizes a model's files to FP6, and loads them.
//! - [`collective`] moves and reduces tensors between devices.
//! - [`Device::query`] and [`target`] say which kernel would run a call and how well, or why none would.
//! - [`bundle`] compiles kernels ahead, for machines that have only a driver.
//! - [`policy`] shows and overrides compiler flags, threads, kernels and collectives, for each backend.
//!
//! # Features
//!
//! All but `mpi` are on by default, and none of those needs a vendor's toolkit to build.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `cpu` | The CPU backend. |
//! | `cuda` | The CUDA backend. NVIDIA's libraries are found at run time. |
//! | `rocm` | The backend for AMD GPUs. HIP is found at run time. |
//! | `hpu` | The backend for Intel Gaudi. Synapse is found at run time. |
//! | `wgpu` | The backend for any Vulkan, Metal or DX12 adapter. It takes the longest to build. |
//! | `mpi` | Collectives between CPUs, and set-up by `mpirun`. It needs MPI and libclang to build. |
//! | `pin-cudarc` | A CUDA version for `cudarc`, which otherwise takes that of `nvcc`, or with no `nvcc` its newest. Turn it off if another of your dependencies picks one. |
#![warn(missing_debug_implementations)]

mod backends;
pub mod bundle;
pub mod checkpoint;
mod devices;
mod fp6_weight;
pub mod optim;
pub mod policy;
mod tensor_file;

pub use devices::{Probe, best, open, probe, target, target_names};
pub use fp6_weight::{ActivationScheme, Fp6Scheme, Fp6Weight};
#[doc(inline)]
pub use kernary_collective as collective;
pub use kernary_core::{
    Call, DType, Device, Element, Error, Evidence, Fault, FaultKind, Grade, Graph, Input, Layout, Output,
    Plan, Program, Refusal, Replays, Result, Rows, Step, Support, Target, Tensor, Variable, View, ViewMut,
    backend, bf16, f16, formula, op,
};

/// Lending the slices of cudarc.
#[cfg(feature = "cuda")]
pub mod cuda {
    pub use kernary_cuda::{Lender, cudarc, with_slices};
}

/// Sharing a wgpu device and its buffers.
#[cfg(feature = "wgpu")]
pub mod wgpu {
    pub use kernary_wgpu::{SharedDevice, wgpu};
}

#[doc = include_str!("ops.md")]
pub mod ops {
    pub use kernary_core::ops::*;
}
