//! The portable GPU kernels of kernary and their host side, for backends with a CUDA-like driver.
//!
//! This crate serves kernary's own backends and changes with them: programs use the `kernary` crate.
//!
//! A kernel's choose step reads an [`Arch`] and returns a [`Recipe`]: plain data that says what to compile
//! and launch. Only building and launching it touch the [`Driver`]. The rest of a backend that is not its vendor's
//! own is in [`device`].

mod arch;
pub mod blas;
pub mod device;
mod driver;
mod fault;
mod ops;
mod recipe;
mod source;

pub use arch::Arch;
pub use driver::{Driver, Function, Gpu, Launch};
pub use fault::FaultRecord;
pub use ops::{fp6_gemm, gemm, kernels, lamb_on_chip};
pub use recipe::{Args, Recipe};
pub use source::{Source, SourceFile};
